"""Runs every check on one case, and joins their outcomes."""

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
    """The interface of each check's module in `checks/`."""

    def judge(self, context: CheckContext, check: str) -> Outcomes:
        """Yield findings and figures, and what was examined: a `LookedAt`, `NotApplicable` or `NotMeasured`."""

    def headlines(self, facts: BaselineData) -> Iterator[Headline]:
        """Yield the check's gated figures in a baseline."""


JUDGES = {
    name: cast(Judge, importlib.import_module(f"compile_gate.checks.{check.judge}")) for name, check in CHECKS.items()
}


class Judgement(Record):
    """The outcome of all checks on one case. `accounts` has each check's status, and `more` asks for more timing."""

    findings: tuple[Finding, ...]
    figures: tuple[Figure, ...]
    errors: tuple[Failure, ...]
    accounts: tuple[CheckStatus, ...]
    more: MoreProcesses | None


def _check_rank(context: CheckContext) -> Judgement:
    """Run every check on one rank, then apply trade-offs and group the findings by cause."""
    outcomes: list[Outcome | Failure] = [
        *check_statuses.no_longer_judged(context),
        *check_statuses.limits_of_the_group(context),
    ]
    statuses: list[CheckStatus] = []
    unmeasured: dict[str, list[NotMeasured]] = {}
    for check in CHECKS:
        if status := check_statuses.unjudged(check, context):
            statuses.append(status)
            continue
        found = list(JUDGES[check].judge(context, check))
        unmeasured[check] = check_statuses.gaps_of(check, context, found)
        statuses.append(check_statuses.account_of(check, context, found, unmeasured[check]))
        outcomes += found
    outcomes += check_statuses.reports_of(unmeasured, statuses, context)
    # Discount chance gains first, so that they cannot offset a rise in another figure.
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
        accounts=tuple(statuses),
        more=max(requests, key=lambda more: (more.paired, more.processes), default=None),
    )


def judge_case(context: CheckContext) -> Judgement:
    """Run every check on each rank of a case, and return the merged outcome."""
    if not context.now.other_ranks:
        return _check_rank(context)
    judgements = [_check_rank(rank_context) for rank_context in ranks.evidence_by_rank(context)]
    return Judgement(
        findings=ranks.merged_findings([judgement.findings for judgement in judgements]),
        figures=ranks.worst_figures([judgement.figures for judgement in judgements]),
        errors=ranks.merged_errors([judgement.errors for judgement in judgements]),
        accounts=ranks.weakest_accounts([judgement.accounts for judgement in judgements]),
        more=judgements[0].more,
    )


def headlines(facts: BaselineData) -> list[Headline]:
    """Return a baseline's gated figures, each from the rank on which it is worst."""
    modules = dict.fromkeys(JUDGES.values())
    return ranks.worst_headlines(
        [headline for rank in by_rank(facts) for module in modules for headline in module.headlines(rank)]
    )
