"""Running every check on one case."""

import importlib
from collections.abc import Iterator
from typing import Protocol, cast

from compile_gate.judge import accounts, causes, luck, ranks, trades
from compile_gate.judge.checks.fallback import lost_a_graph
from compile_gate.judge.evidence import Evidence, Gap, Headline, More, Outcome, Outcomes
from compile_gate.records.checks import CHECKS
from compile_gate.records.measurement import Facts, by_rank
from compile_gate.records.record import Record
from compile_gate.records.results import Account, Failure, Figure, Finding


class Judge(Protocol):
    """What each module in `judge/checks/` holds."""

    def judge(self, evidence: Evidence, check: str) -> Outcomes:
        """Findings and figures, and what they rest on: `LookedAt`, `NotApplicable` or a `Gap`."""

    def headlines(self, facts: Facts) -> Iterator[Headline]:
        """The check's gated figures in a baseline."""


JUDGES = {
    name: cast(Judge, importlib.import_module(f"compile_gate.judge.checks.{check.judge}"))
    for name, check in CHECKS.items()
}


class Judgement(Record):
    findings: tuple[Finding, ...]
    figures: tuple[Figure, ...]
    errors: tuple[Failure, ...]
    accounts: tuple[Account, ...]
    more: More | None


def _judge_rank(evidence: Evidence) -> Judgement:
    outcomes: list[Outcome | Failure] = [*accounts.no_longer_judged(evidence), *accounts.limits_of_the_group(evidence)]
    ended: list[Account] = []
    gaps: dict[str, list[Gap]] = {}
    for check in CHECKS:
        if account := accounts.unjudged(check, evidence):
            ended.append(account)
            continue
        found = list(JUDGES[check].judge(evidence, check))
        gaps[check] = accounts.gaps_of(check, evidence, found)
        ended.append(accounts.account_of(check, evidence, found, gaps[check]))
        outcomes += found
    outcomes += accounts.reports_of(gaps, ended, evidence)
    # Luck is taken out first, so that it pays for nothing.
    outcomes = [luck.discounted(outcome, evidence) if isinstance(outcome, Figure) else outcome for outcome in outcomes]
    outcomes = list(trades.settled(outcomes, evidence))
    findings = list(dict.fromkeys(outcome for outcome in outcomes if isinstance(outcome, Finding)))
    requests = [outcome for outcome in outcomes if isinstance(outcome, More)]
    return Judgement(
        findings=tuple(causes.with_causes(findings, evidence.now, lost_a_graph(evidence))),
        figures=tuple(outcome for outcome in outcomes if isinstance(outcome, Figure)),
        errors=tuple(outcome for outcome in outcomes if isinstance(outcome, Failure)),
        accounts=tuple(ended),
        more=max(requests, key=lambda more: (more.paired, more.processes), default=None),
    )


def judge_case(evidence: Evidence) -> Judgement:
    if not evidence.now.other_ranks:
        return _judge_rank(evidence)
    judged = [_judge_rank(each) for each in ranks.evidence_by_rank(evidence)]
    return Judgement(
        findings=ranks.merged_findings([each.findings for each in judged]),
        figures=ranks.worst_figures([each.figures for each in judged]),
        errors=ranks.merged_errors([each.errors for each in judged]),
        accounts=ranks.weakest_accounts([each.accounts for each in judged]),
        more=judged[0].more,
    )


def headlines(facts: Facts) -> list[Headline]:
    """A baseline's gated figures, each from the rank on which it is worst."""
    judges = dict.fromkeys(JUDGES.values())
    return ranks.worst_headlines(
        [each for rank in by_rank(facts) for judge in judges for each in judge.headlines(rank)]
    )
