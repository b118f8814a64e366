"""The notes that a case's result gets when it was not compared with what a reader would assume."""

from compile_gate.schema.finding_kinds import FindingKind
from compile_gate.schema.results import Finding
from compile_gate.text.wording import quote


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
DEVICE_EXCLUDED = _warning(
    "device_excluded", "It has a baseline for this runner, but `devices` no longer lets it run here."
)
OTHER_SOFTWARE = _note(
    "packages_changed",
    "Packages changed since the baseline, so the base revision cannot show whether this failure was there before.",
)


def renamed(stored_as: str, *, refreshing: bool) -> Finding:
    """Return the warning that the case's baseline is still stored under its former id."""
    return Finding(
        check="baseline",
        kind="renamed",
        subject=stored_as,
        severity="warn",
        message=f"It was {quote(stored_as)}, and was compared with that baseline.",
        fix="" if refreshing else "Move the file with `compile-gate refresh`.",
        acceptable=True,
    )


def could_not_run(problem: str) -> Finding:
    """Return the warning that the base revision could not run the case."""
    message = f"The base revision could not run this case, so only a stored baseline can judge it: {problem}"
    return _warning("base_failed", message)


def could_not_time_again(problem: str) -> Finding:
    """Return the warning that a region's further timing samples, or its pair, could not be taken."""
    message = f"A further run of the command failed, so its times rest on the earlier ones: {problem}"
    return _warning("not_measured", message)


def cannot_rule_out(doubt: str) -> Finding:
    """Return the warning that the base revision cannot be trusted to rule out a regression."""
    return _warning("base_untrusted", f"The base revision cannot rule out a regression. {doubt}")
