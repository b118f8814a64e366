"""Running every check on one case."""

import importlib
from collections.abc import Iterator
from typing import Protocol, cast

from compile_gate.checks.fallback import lost_a_graph
from compile_gate.checks.shared.context import CheckContext, Headline, MoreProcesses, NotMeasured, Outcome, Outcomes
from compile_gate.config.checks import CHECKS
from compile_gate.schema.measurement import BaselineData, by_rank
from compile_gate.schema.record import Record
from compile_gate.schema.results import CheckStatus, Failure, Figure, Finding
from compile_gate.verdict import causes, chance_gains, check_statuses, ranks, trades


class Judge(Protocol):
    """What each module in `checks/` holds."""

    def judge(self, context: CheckContext, check: str) -> Outcomes:
        """Findings and figures, and what they rest on: `LookedAt`, `NotApplicable` or a `NotMeasured`."""

    def headlines(self, facts: BaselineData) -> Iterator[Headline]:
        """The check's gated figures in a baseline."""


JUDGES = {
    name: cast(Judge, importlib.import_module(f"compile_gate.checks.{check.judge}")) for name, check in CHECKS.items()
}


class Judgement(Record):
    findings: tuple[Finding, ...]
    figures: tuple[Figure, ...]
    errors: tuple[Failure, ...]
    accounts: tuple[CheckStatus, ...]
    more: MoreProcesses | None


def _judge_rank(context: CheckContext) -> Judgement:
    outcomes: list[Outcome | Failure] = [
        *check_statuses.no_longer_judged(context),
        *check_statuses.limits_of_the_group(context),
    ]
    ended: list[CheckStatus] = []
    gaps: dict[str, list[NotMeasured]] = {}
    for check in CHECKS:
        if account := check_statuses.unjudged(check, context):
            ended.append(account)
            continue
        found = list(JUDGES[check].judge(context, check))
        gaps[check] = check_statuses.gaps_of(check, context, found)
        ended.append(check_statuses.account_of(check, context, found, gaps[check]))
        outcomes += found
    outcomes += check_statuses.reports_of(gaps, ended, context)
    # Luck is taken out first, so that it pays for nothing.
    outcomes = [
        chance_gains.discounted(outcome, context) if isinstance(outcome, Figure) else outcome for outcome in outcomes
    ]
    outcomes = list(trades.settled(outcomes, context))
    findings = list(dict.fromkeys(outcome for outcome in outcomes if isinstance(outcome, Finding)))
    requests = [outcome for outcome in outcomes if isinstance(outcome, MoreProcesses)]
    return Judgement(
        findings=tuple(causes.with_causes(findings, context.now, lost_a_graph(context))),
        figures=tuple(outcome for outcome in outcomes if isinstance(outcome, Figure)),
        errors=tuple(outcome for outcome in outcomes if isinstance(outcome, Failure)),
        accounts=tuple(ended),
        more=max(requests, key=lambda more: (more.paired, more.processes), default=None),
    )


def judge_case(context: CheckContext) -> Judgement:
    if not context.now.other_ranks:
        return _judge_rank(context)
    judged = [_judge_rank(each) for each in ranks.evidence_by_rank(context)]
    return Judgement(
        findings=ranks.merged_findings([each.findings for each in judged]),
        figures=ranks.worst_figures([each.figures for each in judged]),
        errors=ranks.merged_errors([each.errors for each in judged]),
        accounts=ranks.weakest_accounts([each.accounts for each in judged]),
        more=judged[0].more,
    )


def headlines(facts: BaselineData) -> list[Headline]:
    """A baseline's gated figures, each from the rank on which it is worst."""
    judges = dict.fromkeys(JUDGES.values())
    return ranks.worst_headlines(
        [each for rank in by_rank(facts) for judge in judges for each in judge.headlines(rank)]
    )
