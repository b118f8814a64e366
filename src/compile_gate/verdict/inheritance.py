"""Tells the failures that a change introduces from those that its base revision already has. It does no I/O."""

import dataclasses
from collections.abc import Sequence

from compile_gate.checks.registry import TIMED
from compile_gate.checks.shared import value_messages, waivers
from compile_gate.schema.measurement import by_rank, differences
from compile_gate.schema.results import RIGHT, CaseResult, Finding

_INHERITED = "Inherited: the base revision has this too, so this change is not the cause."
_THERE_TOO = "The base revision has this too."
_BEYOND = "Against the base revision:"
# These findings say how far a figure moved, so they read differently against the base revision.
_KINDS_WITH_FIGURES = ("regressed", "break_more_often", "outputs_changed", "new_distance", "wider_dtype")


def _inheritable(findings: Sequence[Finding]) -> list[Finding]:
    """Return the failures and warnings that the base revision could have too.

    Skip those of `baseline`, and timing findings, which are checked by timing both revisions side by side.
    """
    return [finding for finding in findings if finding.severity != "info" and finding.check not in (*TIMED, "baseline")]


def _inheritable_failures(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in _inheritable(findings) if finding.severity == "fail"]


def other_software(result: CaseResult) -> list[str]:
    """Return the software versions that changed since the baseline.

    Both revisions run with today's packages. So if any changed, running the base revision cannot show whether a failure
    was there before.
    """
    if not result.reference or not result.measurement:
        return []
    return differences(result.reference.environment.software(), result.measurement.environment.software())


def checks_to_try(result: CaseResult, checks: frozenset[str], *, against_stored: bool) -> frozenset[str]:
    """Return the checks to run on the base revision to learn whether it has the same failures; perhaps none."""
    may_inherit = against_stored and not other_software(result)
    failed = {
        finding.check for finding in _inheritable_failures(result.findings) if may_inherit or not finding.acceptable
    }
    if not failed:
        return frozenset()
    if "variations" not in failed:
        checks -= {"variations"}
    if failed.isdisjoint((*RIGHT, "outputs")):  # no values need to be compared
        return checks - TIMED - RIGHT
    return checks - TIMED


def _covers(ours: Finding, other: Finding) -> bool:
    """Whether both are about the same thing, and `ours` is at least as severe."""
    is_as_severe = ours.severity == "fail" or other.severity != "fail"
    return is_as_severe and ours.topic == other.topic


def _covers_in_place(ours: Finding, other: Finding) -> bool:
    """Whether `ours` covers `other` and is on the same line. Both must be of one revision, since lines move."""
    return _covers(ours, other) and ours.location == other.location


def _acceptable(findings: Sequence[Finding]) -> list[Finding]:
    """Return the inheritable findings that refreshing the baseline would accept."""
    return [finding for finding in _inheritable(findings) if finding.acceptable]


def _mark_if_inherited(finding: Finding, of_the_base: list[Finding], beyond_the_base: list[Finding]) -> Finding:
    """Return the finding as an inherited warning if the base revision has it too, and the change adds nothing to it.

    The base revision must itself fail against the baseline. If two changes are each within the tolerance but exceed it
    together, the second one fails.
    """
    if not finding.acceptable or not any(_covers(base_finding, finding) for base_finding in of_the_base):
        return finding
    own = next((added for added in beyond_the_base if _covers_in_place(added, finding)), None)
    if own is None:
        details = (_INHERITED, *finding.details)
        return dataclasses.replace(finding, severity="warn", acceptable=False, details=details, inherited=True)
    if own.kind not in _KINDS_WITH_FIGURES:
        return finding
    return dataclasses.replace(finding, details=(f"{_BEYOND} {own.message}", *finding.details))


def mark_inherited(findings: Sequence[Finding], base: CaseResult, against_base: Sequence[Finding]) -> list[Finding]:
    """Return the findings with the inherited ones marked, plus those of the change that an inherited one had hidden.

    `against_base` holds the change's findings if the base revision were the baseline.
    """
    beyond_the_base = _acceptable(against_base)
    of_the_base = _acceptable(base.findings)
    findings = [_mark_if_inherited(finding, of_the_base, beyond_the_base) for finding in findings]
    inherited_checks = {finding.check for finding in findings if finding.inherited and not finding.gain}
    own = [finding for finding in findings if not finding.inherited]
    for added in beyond_the_base:
        is_reported = any(_covers_in_place(finding, added) for finding in own)
        if added.check in inherited_checks and not added.gain and not is_reported:
            findings.append(dataclasses.replace(added, message=f"{_BEYOND} {added.message}", caused_by=None))
    return sorted(findings, key=lambda finding: finding.severity != "fail")


def _wrong_values(case: CaseResult, check: str) -> dict[object, float]:
    """Return each value that a check found wrong, with the RMS of its error, or 0 where it has none."""
    errors: dict[object, float] = {}
    if case.measurement is None:
        return errors
    for rank, measured in enumerate(by_rank(case.measurement)):
        if measured.values is None:
            continue
        if check == "numerics":
            for failure in measured.values.refutations:
                errors[rank, failure.build, failure.pass_index] = 0.0
        for difference in measured.values.differences:
            if value_messages.check_of(difference) != check:
                continue
            error_rms = 0.0
            if difference.kind == "elements" and difference.elements:
                error_rms = difference.elements.error_rms
            errors[rank, difference.kind, difference.place] = error_rms
    return errors


def _figure_moved(finding: Finding, result: CaseResult, base: CaseResult) -> bool:
    """Whether the figure that misses its budget has another value than in the base revision."""
    now = {(figure.check, figure.name): figure.now for figure in result.figures}
    before = {(figure.check, figure.name): figure.now for figure in base.figures}
    return now.get((finding.check, finding.subject)) != before.get((finding.check, finding.subject))


def _base_has_same_fault(finding: Finding, result: CaseResult, base: CaseResult) -> bool:
    """Whether the base revision has the same failure.

    Where values are wrong, each must be wrong in the base revision too, and its error must not have grown much.
    """
    errors, base_errors = _wrong_values(result, finding.check), _wrong_values(base, finding.check)
    if errors and finding.check in RIGHT:
        most = waivers.KNOWN_ERROR.bound
        return all(value in base_errors and error <= most * base_errors[value] for value, error in errors.items())
    if finding.kind == "over_budget" and _figure_moved(finding, result, base):
        return False
    of_the_base = {(other.topic, other.code, other.ranks) for other in _inheritable_failures(base.findings)}
    return (finding.topic, finding.code, finding.ranks) in of_the_base


def note_shared_faults(result: CaseResult, base: CaseResult) -> list[Finding]:
    """Return the findings, with a note on each failure that no baseline can accept and that the base has too."""
    findings = []
    for finding in result.findings:
        is_a_fault = bool(_inheritable_failures([finding])) and not finding.acceptable
        if is_a_fault and _base_has_same_fault(finding, result, base):
            findings.append(dataclasses.replace(finding, details=(_THERE_TOO, *finding.details)))
        else:
            findings.append(finding)
    return findings
