"""Every step from the checks' findings to a case's verdict, in order. No code outside `verdict/` edits a finding.

Steps 1 to 5 need only the measurement and the baseline, and `judge_case` runs them:

1. Run each check on one rank, in a pytest run test by test, and give it a status.
2. Discount the gains that may be chance, or that a failure may have caused.
3. Let the real gains pay for rises in other figures.
4. Group each finding under the failure that caused it.
5. Merge the ranks.

The later steps need what the engine learns afterwards, so it calls each one when it can:

6. `locate_at_case` gives the case's own line to the findings that have none.
7. `add_origin` says where a wrong value or a crash begins, once that has been traced.
8. `mark_inherited` turns into warnings the failures that the base revision has too.
9. `add_note` says why the base revision did not run, or cannot be trusted.
10. `join_regions` settles what a command and its regions report together.
11. `advise_bisect` tells how to find the commit behind an inherited finding. Under `explain`, `rank_for_explain` runs
    in its place.
12. `accept_by_refresh` turns into warnings the failures that `refresh` has just recorded.
13. `add_tuning` adds the ranking of `explain --tune`, which replaces the advice on modes.

After any step, the verdict is the most severe of the findings and the errors: see `verdict_of`.
"""

import dataclasses
import shlex
from collections.abc import Iterable, Sequence

from compile_gate.checks.fallback import lost_a_graph
from compile_gate.checks.registry import checks_among
from compile_gate.checks.shared.context import CheckContext, MoreProcesses, NotMeasured, Outcome
from compile_gate.config.checks import Rules
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.locating import OperatorFault
from compile_gate.schema.record import Location, Record
from compile_gate.schema.results import CaseResult, CheckStatus, Failure, Figure, Finding, verdict_of
from compile_gate.schema.sources import Origin
from compile_gate.schema.tuning import CompileSettings, Tuning
from compile_gate.text.wording import quote
from compile_gate.verdict import (
    advice,
    causes,
    chance_gains,
    check_statuses,
    inheritance,
    origins,
    per_test,
    ranks,
    regions,
    trades,
)


class Judgement(Record):
    """The outcome of all checks on one case. `statuses` has one for each check, and `more` asks for more timing."""

    findings: tuple[Finding, ...]
    figures: tuple[Figure, ...]
    errors: tuple[Failure, ...]
    statuses: tuple[CheckStatus, ...]
    more: MoreProcesses | None


def _run_checks(context: CheckContext) -> tuple[list[Outcome | Failure], list[CheckStatus]]:
    """Return all that the checks yield for one rank, and the status of each check."""
    outcomes: list[Outcome | Failure] = []
    outcomes += check_statuses.no_longer_judged(context)
    outcomes += check_statuses.limits_of_the_group(context)
    statuses: list[CheckStatus] = []
    unmeasured: dict[str, list[NotMeasured]] = {}
    for name, check in checks_among([*context.checks, *context.rules.plugins, *context.baseline.plugins]).items():
        skipped = check_statuses.unjudged(name, context)
        if skipped:
            statuses.append(skipped)
            continue
        found: list[Outcome] = []
        if not check_statuses.lacks_a_hook(name, context):
            found += per_test.outcomes_of(check, context)
        unmeasured[name] = check_statuses.gaps_of(name, context, found)
        statuses.append(check_statuses.status_of(name, context, found, unmeasured[name]))
        outcomes += found
    outcomes += check_statuses.reports_of(unmeasured, statuses, context)
    return outcomes, statuses


def _judge_rank(context: CheckContext) -> Judgement:
    """Run steps 1 to 4 on one rank."""
    outcomes, statuses = _run_checks(context)
    outcomes = list(chance_gains.discounted(outcomes, context))
    outcomes = list(chance_gains.unpraised(outcomes))
    outcomes = list(trades.settled(outcomes, context))
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    findings = list(dict.fromkeys(findings))  # several checks may give the same note
    findings = causes.with_causes(findings, context.now, lost_a_graph(context))
    requests = [outcome for outcome in outcomes if isinstance(outcome, MoreProcesses)]
    return Judgement(
        findings=tuple(findings),
        figures=tuple(outcome for outcome in outcomes if isinstance(outcome, Figure)),
        errors=tuple(outcome for outcome in outcomes if isinstance(outcome, Failure)),
        statuses=tuple(statuses),
        more=max(requests, key=lambda more: (more.paired, more.processes), default=None),
    )


def judge_case(context: CheckContext) -> Judgement:
    """Run steps 1 to 5: judge each rank of a case, and merge the outcomes."""
    if not context.now.other_ranks:
        return _judge_rank(context)
    judgements = [_judge_rank(rank_context) for rank_context in ranks.context_by_rank(context)]
    return Judgement(
        findings=ranks.merged_findings([judgement.findings for judgement in judgements]),
        figures=ranks.worst_figures([judgement.figures for judgement in judgements]),
        errors=ranks.merged_errors([judgement.errors for judgement in judgements]),
        statuses=ranks.weakest_statuses([judgement.statuses for judgement in judgements]),
        more=judgements[0].more,
    )


def _with_findings(result: CaseResult, findings: Iterable[Finding]) -> CaseResult:
    """Return the result with these findings, and with the verdict that follows from them."""
    findings = tuple(findings)
    return dataclasses.replace(result, findings=findings, verdict=verdict_of(findings, result.errors))


def locate_at_case(findings: Sequence[Finding], case_location: Location | None) -> list[Finding]:
    """Step 6: return the findings, with the line of the case's factory for those that have no line."""
    return [dataclasses.replace(finding, location=finding.location or case_location) for finding in findings]


def add_origin(
    result: CaseResult,
    traced: Finding,
    origin: Origin | None,
    problem: str = "",
    operator_faults: Sequence[OperatorFault] = (),
) -> CaseResult:
    """Step 7: add the origin to the finding `traced`. `problem` says why the search ended early, if it did."""
    findings = list(result.findings)
    findings[findings.index(traced)] = origins.with_origin(traced, origin, problem, operator_faults)
    return _with_findings(result, findings)


def mark_inherited(
    result: CaseResult, base: CaseResult, rules: Rules, checks: frozenset[str], *, may_inherit: bool
) -> CaseResult:
    """Step 8: mark the findings that the base revision has too.

    `base` is the base revision's result for `checks`, against the same baseline. Only with `may_inherit` can an
    inherited failure become a warning.
    """
    findings = inheritance.note_shared_faults(result, base)
    if may_inherit and not inheritance.other_software(result) and result.measurement and base.measurement:
        judgement = judge_case(CheckContext(result.measurement, facts_of(base.measurement), rules, checks))
        against_base = locate_at_case(judgement.findings, result.location)
        findings = inheritance.mark_inherited(findings, base, against_base)
    return _with_findings(result, causes.ungroup_orphans(findings))


def add_note(result: CaseResult, note: Finding) -> CaseResult:
    """Step 9: add one of the findings of `notes.py`, unless the result has it already."""
    return _with_findings(result, dict.fromkeys((*result.findings, note)))


def join_regions(
    command: CaseResult, region_results: Sequence[CaseResult], left_out: Sequence[str]
) -> list[CaseResult]:
    """Step 10: return the results of a command and of its regions, in which each finding stands once.

    `left_out` names the regions that were not replayed.
    """
    results = [add_note(command, regions.left_out(left_out)) if left_out else command]
    for result in region_results:
        findings = regions.without_repeats(regions.without_unlike_costs(result), command)
        results.append(_with_findings(result, causes.ungroup_orphans(findings)))
    return results


def advise_bisect(result: CaseResult, good_commit: str, bad_commit: str) -> CaseResult:
    """Step 11: give each inherited finding, as its fix, the `bisect` command that searches these commits."""
    findings = list(result.findings)
    for index, finding in enumerate(findings):
        if finding.inherited and not finding.caused_by:
            words = ["compile-gate", "bisect", good_commit, bad_commit, "-k", result.id, "--only", finding.check]
            findings[index] = dataclasses.replace(finding, fix=f"Find the commit with {quote(shlex.join(words))}.")
    return _with_findings(result, findings)


def rank_for_explain(result: CaseResult) -> CaseResult:
    """Step 11 under `explain`: replace the findings with the list of things to fix, the most costly first."""
    if result.verdict == "skip":
        return result
    return _with_findings(result, advice.ranked_findings(result))


def accept_by_refresh(result: CaseResult, *, budgets_too: bool) -> CaseResult:
    """Step 12: turn the failures that a new baseline accepts into warnings, and with `budgets_too` the others too.

    A case that is wrong or not compiled gets no baseline, and is left as it is.
    """
    if result.wrong or result.verdict != "fail":
        return result
    findings = list(result.findings)
    for index, finding in enumerate(findings):
        if finding.severity == "fail" and (finding.acceptable or budgets_too):
            findings[index] = dataclasses.replace(finding, severity="warn")
    return _with_findings(result, findings)


def add_tuning(result: CaseResult, tuning: Tuning | None) -> CaseResult:
    """Step 13: add a ranking of the ways to compile. If it has measured other modes, drop the guess about them."""
    ways = tuning.ranked if tuning else ()
    has_other_modes = any(way.settings and way.settings.mode != CompileSettings().mode for way in ways)
    findings = tuple(finding for finding in result.findings if not (has_other_modes and finding.kind == "mode_advice"))
    return dataclasses.replace(result, tuning=tuning, findings=findings)
