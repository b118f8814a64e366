"""Settles what a command and its regions report together."""

import dataclasses
from collections.abc import Sequence

from compile_gate.checks.registry import checks_among
from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.check import Group
from compile_gate.schema.results import CaseResult, Finding
from compile_gate.text.wording import quote

_MAX_NAMED = 10
_OTHER_SHAPES = Finding(
    check="baseline",
    kind="other_shapes",
    severity="info",
    message="The replayed call has other shapes than the baseline's, so a rise in its cost "
    f"only warns, up to {waivers.OTHER_SHAPES.bound:g} times.",
    acceptable=True,
)


def not_replayed(reason: str) -> Finding:
    """Return the warning for a region that could not be checked."""
    return Finding(check="baseline", kind="not_replayed", severity="warn", message=f"It was not measured. {reason}")


def left_out(names: Sequence[str]) -> Finding:
    """Return the note that lists the regions beyond the limit."""
    details = [quote(name) for name in names[:_MAX_NAMED]]
    if len(names) > _MAX_NAMED:
        details.append(f"and {len(names) - _MAX_NAMED} more")
    return Finding(
        check="baseline",
        kind="regions_left_out",
        severity="info",
        message=f"{len(names)} of its regions were not replayed, since their number is limited.",
        details=tuple(details),
        fix="Choose the regions with `regions = [...]` in the config, or with `-k`.",
    )


def _as_warning(finding: Finding) -> Finding:
    return dataclasses.replace(finding, severity="warn") if finding.severity == "fail" else finding


def has_other_shapes(result: CaseResult) -> bool:
    """Whether the replayed call has other shapes than the one that its baseline was recorded with."""
    if result.measurement is None or result.reference is None:
        return False
    return result.reference.definition.get("shapes") != result.measurement.definition.get("shapes")


def _costs_that_shapes_explain(result: CaseResult) -> set[str]:
    """Return the checks of costs in which no figure rose by more than other shapes can explain."""
    checks = {
        name
        for name, check in checks_among(status.check for status in result.checks).items()
        if check.group is Group.COST
    }
    for figure in result.figures:
        is_a_rise = figure.status == "worse" and figure.baseline is not None
        if is_a_rise and figure.now > waivers.OTHER_SHAPES.bound * (figure.baseline or 0):
            checks.discard(figure.check)
    return checks


def without_unlike_costs(result: CaseResult) -> list[Finding]:
    """Return a region's findings, with a warning for each rise in cost that other shapes can explain.

    A script picks its own inputs, so an unrelated change can give the replayed call a longer batch.
    """
    if not has_other_shapes(result):
        return list(result.findings)
    waived = _costs_that_shapes_explain(result)
    findings = [
        _as_warning(finding) if finding.acceptable and finding.check in waived else finding
        for finding in result.findings
    ]
    return [*findings, _OTHER_SHAPES]


def without_repeats(findings: Sequence[Finding], command: CaseResult) -> list[Finding]:
    """Return a region's findings, without the failures that its command reports too, and without their effects."""
    in_the_command = {(finding.topic, finding.location) for finding in command.findings if finding.severity == "fail"}
    kept = [finding for finding in findings if (finding.topic, finding.location) not in in_the_command]
    repeated = _causes(findings) - _causes(kept)
    return [finding for finding in kept if finding.caused_by not in repeated]


def _causes(findings: Sequence[Finding]) -> set[str]:
    return {finding.check for finding in findings if finding.severity == "fail" and not finding.caused_by}
