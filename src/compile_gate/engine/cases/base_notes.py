"""The notes that a case's result gets when the base revision did not run, or cannot be trusted."""

import dataclasses

from compile_gate.schema.finding_kinds import FindingKind
from compile_gate.schema.results import CaseResult, Finding, verdict_of


def _note(kind: FindingKind, message: str) -> Finding:
    return Finding(check="baseline", kind=kind, severity="info", message=message)


def _warning(kind: FindingKind, message: str) -> Finding:
    return Finding(check="baseline", kind=kind, severity="warn", message=message)


LACKS_THE_CASE = _note(
    "base_lacks_case", "The base revision did not run, since it lacks the case. Only a stored baseline can judge it."
)
EDITED_BASELINE = _note(
    "baseline_edited", "The base revision did not run: the change edits the stored baseline, and is judged by that."
)
OTHER_SOFTWARE = _note(
    "packages_changed",
    "Packages changed since the baseline, so the base revision cannot show whether this failure was there before.",
)


def could_not_run(problem: str) -> Finding:
    """Return the warning that the base revision could not run the case."""
    message = f"The base revision could not run this case, so the stored baseline was used: {problem}"
    return _warning("base_failed", message)


def cannot_rule_out(doubt: str) -> Finding:
    """Return the warning that the base revision cannot be trusted to rule out a regression."""
    return _warning("base_untrusted", f"The base revision cannot rule out a regression. {doubt}")


def added(result: CaseResult, note: Finding) -> CaseResult:
    """Return the result with this note added, unless it has it already, and with its verdict updated."""
    findings = tuple(dict.fromkeys((*result.findings, note)))
    return dataclasses.replace(result, findings=findings, verdict=verdict_of(findings, result.errors))
