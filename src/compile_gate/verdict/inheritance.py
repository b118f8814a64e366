"""Telling the failures that a change brings from those that its base revision already has. Pure."""

import dataclasses

from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.context import CheckContext
from compile_gate.config.checks import TIMED, Rules
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.measurement import by_rank, differences
from compile_gate.schema.results import RIGHT, CaseResult, Finding, verdict_of
from compile_gate.verdict.steps import judge_case

_INHERITED = "Inherited: the base revision has this too, so this change is not the cause."
_THERE_TOO = "The base revision has this too."
_BEYOND = "Against the base revision:"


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


def _covers(ours: Finding, other: Finding) -> bool:
    """Whether both are about the same thing, and `ours` is at least as severe."""
    is_as_severe = ours.severity == "fail" or other.severity != "fail"
    return is_as_severe and (ours.check, ours.subject, ours.gain) == (other.check, other.subject, other.gain)


def _covers_in_place(ours: Finding, other: Finding) -> bool:
    """As `_covers`, for two findings of one revision, whose lines can be compared."""
    return _covers(ours, other) and ours.location == other.location


def _acceptable(findings: tuple[Finding, ...]) -> list[Finding]:
    return [finding for finding in _inheritable(findings) if finding.acceptable]


def _beyond_the_base(result: CaseResult, base: CaseResult, rules: Rules, checks: frozenset[str]) -> list[Finding]:
    """What the change itself brings: its findings if the base revision were the baseline."""
    assert result.measurement and base.measurement
    judgement = judge_case(CheckContext(result.measurement, facts_of(base.measurement), rules, checks))
    found = _acceptable(judgement.findings)
    return [dataclasses.replace(finding, location=finding.location or result.location) for finding in found]


def _settled(finding: Finding, of_the_base: list[Finding], beyond_the_base: list[Finding]) -> Finding:
    """The base must fail by itself. Two steps that are each within the tolerance add up to a failure of the second."""
    if not finding.acceptable or not any(_covers(theirs, finding) for theirs in of_the_base):
        return finding
    own = next((added for added in beyond_the_base if _covers_in_place(added, finding)), None)
    if own is None:
        details = (_INHERITED, *finding.details)
        return dataclasses.replace(finding, severity="warn", acceptable=False, details=details, inherited=True)
    if own.message == finding.message:
        return finding
    return dataclasses.replace(finding, details=(f"{_BEYOND} {own.message}", *finding.details))


def _acquitted(findings: list[Finding], base: CaseResult, beyond_the_base: list[Finding]) -> list[Finding]:
    """The findings with the inherited ones marked, and with those of the change that an inherited one had hidden."""
    of_the_base = _acceptable(base.findings)
    findings = [_settled(finding, of_the_base, beyond_the_base) for finding in findings]
    inherited_checks = {finding.check for finding in findings if finding.inherited and not finding.gain}
    own = [finding for finding in findings if not finding.inherited]
    for added in beyond_the_base:
        is_reported = any(_covers_in_place(finding, added) for finding in own)
        if added.check in inherited_checks and not added.gain and not is_reported:
            findings.append(dataclasses.replace(added, message=f"{_BEYOND} {added.message}", caused_by=None))
    return sorted(findings, key=lambda finding: finding.severity != "fail")


def _wrong_values(case: CaseResult, check: str) -> dict[object, float]:
    """Each value that a check found wrong, with the RMS of its error, or 0 where it has none."""
    errors: dict[object, float] = {}
    for rank, measured in enumerate(by_rank(case.measurement) if case.measurement else ()):
        for mismatch in measured.mismatches:
            if mismatch.check == check:
                errors[rank, mismatch.kind, mismatch.where] = 0.0
        for difference in measured.values.differences if measured.values else ():
            if difference.place.check == check and difference.kind == "elements" and difference.elements:
                errors[rank, difference.place] = difference.elements.error_rms
    return errors


def _is_there_too(finding: Finding, result: CaseResult, base: CaseResult) -> bool:
    """Whether the base has the same fault; or each of the wrong values, with an error of about the same size."""
    ours, theirs = _wrong_values(result, finding.check), _wrong_values(base, finding.check)
    if ours and finding.check in RIGHT:
        most = waivers.SAME_WRONG_VALUE.bound
        return all(value in theirs and error <= most * theirs[value] for value, error in ours.items())
    alike = {(other.check, other.message, other.code) for other in _failures(base.findings)}
    return (finding.check, finding.message, finding.code) in alike


def with_inheritance(
    result: CaseResult, base: CaseResult, rules: Rules, checks: frozenset[str], *, may_acquit: bool
) -> CaseResult:
    """`base` is the base revision's result for `checks`, against the same baseline."""
    findings = list(result.findings)
    for index, finding in enumerate(findings):
        if _failures((finding,)) and not finding.acceptable and _is_there_too(finding, result, base):
            findings[index] = dataclasses.replace(finding, details=(_THERE_TOO, *finding.details))
    if may_acquit and not other_software(result) and result.measurement and base.measurement:
        findings = _acquitted(findings, base, _beyond_the_base(result, base, rules, checks))
    # A failure whose cause turned out to be inherited is the change's own, and must be seen.
    causes = {None, *(each.check for each in findings if each.severity == "fail" and each.caused_by is None)}
    findings = [
        dataclasses.replace(each, caused_by=None) if each.severity == "fail" and each.caused_by not in causes else each
        for each in findings
    ]
    return dataclasses.replace(result, findings=tuple(findings), verdict=verdict_of(findings, result.errors))
