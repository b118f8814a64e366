"""Telling the failures that a change brings from those that its base revision already has. Pure."""

import dataclasses

from compile_gate.judge.case import judge_case
from compile_gate.judge.evidence import Evidence
from compile_gate.records.baselines import facts_of
from compile_gate.records.checks import RIGHT, TIMED, Rules
from compile_gate.records.measurement import differences
from compile_gate.records.results import CaseResult, Finding, verdict_of

_INHERITED = "Inherited: the base revision has this too, so this change is not the cause."
_THERE_TOO = "The base revision has this too."


def _inheritable(findings: tuple[Finding, ...]) -> list[Finding]:
    """Times have their own way to the base revision, which is a pair."""
    return [each for each in findings if each.severity != "info" and each.check not in (*TIMED, "baseline")]


def _failures(findings: tuple[Finding, ...]) -> list[Finding]:
    return [each for each in _inheritable(findings) if each.severity == "fail"]


def other_software(result: CaseResult) -> list[str]:
    """Both revisions share this environment, so the base cannot acquit a package that is not the baseline's."""
    if not result.reference or not result.measurement:
        return []
    return differences(result.reference.environment.software(), result.measurement.environment.software())


def checks_to_try(result: CaseResult, checks: frozenset[str], *, against_stored: bool) -> frozenset[str]:
    """What to run on the base revision in order to learn whose failures these are; perhaps nothing."""
    may_acquit = against_stored and not other_software(result)
    failed = {each.check for each in _failures(result.findings) if may_acquit or not each.acceptable}
    compares_values = not failed.isdisjoint((*RIGHT, "outputs"))
    return checks - TIMED - (frozenset() if compares_values else RIGHT) if failed else frozenset()


def _is_alike(ours: Finding, theirs: Finding) -> bool:
    """A line may have moved."""
    return (ours.check, ours.message, ours.code) == (theirs.check, theirs.message, theirs.code)


def _is_inherited(finding: Finding, of_the_base: list[Finding], beyond_the_base: list[Finding]) -> bool:
    """The base must fail by itself. Two steps that are each within the tolerance add up to a failure of the second."""
    theirs, ours = (
        [
            each
            for each in findings
            if (each.check, each.severity) == (finding.check, finding.severity) and each.acceptable
        ]
        for findings in (of_the_base, beyond_the_base)
    )
    if not ours:
        return bool(theirs)
    is_new = any(_is_alike(finding, each) and finding.location == each.location for each in ours)
    return not is_new and any(_is_alike(finding, each) for each in theirs)


def _is_there_too(finding: Finding, result: CaseResult, base: CaseResult) -> bool:
    """The same fault, or the same value being wrong in the same way, though perhaps by another amount."""
    if any(_is_alike(finding, each) for each in _failures(base.findings)):
        return True
    ours, theirs = (
        {(each.kind, each.where) for each in case.measurement.mismatches or () if each.check == finding.check}
        if case.measurement
        else set()
        for case in (result, base)
    )
    return bool(ours) and ours <= theirs


def with_inheritance(
    result: CaseResult, base: CaseResult, rules: Rules, checks: frozenset[str], *, may_acquit: bool
) -> CaseResult:
    """`base` is the base revision's result for `checks`, against the same baseline."""
    of_the_base, beyond_the_base = _inheritable(base.findings), None
    if may_acquit and not other_software(result) and result.measurement and base.measurement:
        evidence = Evidence(result.measurement, facts_of(base.measurement), rules, checks)
        beyond_the_base = _inheritable(judge_case(evidence).findings)

    def settled(finding: Finding) -> Finding:
        if not _inheritable((finding,)):
            return finding
        if finding.severity == "fail" and not finding.acceptable and _is_there_too(finding, result, base):
            return dataclasses.replace(finding, details=(_THERE_TOO, *finding.details))
        if finding.acceptable and beyond_the_base is not None and _is_inherited(finding, of_the_base, beyond_the_base):
            details = (_INHERITED, *finding.details)
            return dataclasses.replace(finding, severity="warn", acceptable=False, details=details, inherited=True)
        return finding

    findings = [settled(finding) for finding in result.findings]
    # A failure whose cause turned out to be inherited is the change's own, and must be seen.
    causes = {None, *(each.check for each in findings if each.severity == "fail" and each.caused_by is None)}
    findings = [
        dataclasses.replace(each, caused_by=None) if each.severity == "fail" and each.caused_by not in causes else each
        for each in findings
    ]
    return dataclasses.replace(result, findings=tuple(findings), verdict=verdict_of(findings, result.errors))
