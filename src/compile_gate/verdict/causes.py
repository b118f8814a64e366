"""Groups each finding under the failure that caused it, so that one cause is reported once."""

import dataclasses
import functools
from collections.abc import Sequence

from compile_gate.checks import graph_breaks
from compile_gate.checks.registry import CHECKS, check_named
from compile_gate.schema.measurement import Event, Measurement, When
from compile_gate.schema.results import Finding

_SEVERITY_ORDER = {"fail": 0, "warn": 1, "info": 2}


@functools.cache
def _deepest_cause_first() -> list[str]:
    """Return the checks so that each comes after all that can explain it, and otherwise in the order of `CHECKS`."""
    left, order = list(CHECKS), []
    while left:
        explained: set[str] = set()
        for check in left:
            explained.update(CHECKS[check].explains)
        deepest = next(check for check in left if check not in explained)
        order.append(deepest)
        left.remove(deepest)
    return order


def _follows_from_a_break(recompile: Event) -> bool:
    """Whether a recompile is on a break's result, or in the first call, where only a break makes a frame run twice."""
    return recompile.on_break_result or recompile.when == When(call=0)


def _stands_alone(finding: Finding, cause: Finding, now: Measurement, lost_a_graph: bool) -> bool:
    """Whether a finding is reported by itself although the cause's check could explain it."""
    if finding.kind == "region_gone":
        return True
    match cause.check, finding.check:
        case "numerics", "recompiles":  # a wrong value explains only that outputs do not repeat
            return finding.kind != "unrepeatable"
        case "graph_breaks", "recompiles":
            events = (*(now.recompiles or ()), *filter(None, [now.unsettled]))
            return not any(_follows_from_a_break(event) and event.location == finding.location for event in events)
        case "flops", "fallback":  # more work explains more operators, but not a lost graph
            return not finding.acceptable or lost_a_graph
        case (_, "fallback") | ("graph_breaks", "host_syncs"):  # separate if it is on another line than the cause
            return finding.location is not None and finding.location != cause.location
        case "fallback", "recompiles":  # code that is no longer compiled cannot recompile
            return cause.location is None or cause.kind == "region_gone"
    return False


def _group_within_checks(findings: list[Finding]) -> None:
    """Group a check's further failures under its first one, if they have no line of their own.

    This changes `findings` in place, and applies only to checks that are marked `one_story`.
    """
    leading: set[str] = set()
    for index, finding in enumerate(findings):
        if check_named(finding.check).one_story and finding.severity == "fail" and finding.caused_by is None:
            follows = finding.location is None and (finding.acceptable or finding.check == "fallback")
            if finding.check in leading and follows:
                findings[index] = dataclasses.replace(finding, caused_by=finding.check)
            leading.add(finding.check)


def _is_new_logging(finding: Finding) -> bool:
    is_new_break = (finding.check, finding.kind) == ("graph_breaks", "new_event")
    return is_new_break and graph_breaks.is_logging(Event(kind=finding.subject, code=finding.code))


def _with_logging_grouped(given: Sequence[Finding]) -> list[Finding]:
    """Return the findings, with the failures from further log statements under the first one, which leads its check."""
    findings = [
        dataclasses.replace(finding, caused_by=None) if _is_new_logging(finding) else finding for finding in given
    ]
    logging = [finding for finding in findings if _is_new_logging(finding) and finding.severity == "fail"]
    if len(logging) < 2:
        return findings
    start = next(index for index, finding in enumerate(findings) if finding.check == "graph_breaks")
    further = [dataclasses.replace(finding, caused_by="graph_breaks") for finding in logging[1:]]
    others = [finding for finding in findings[start:] if finding not in logging]
    return [*findings[:start], logging[0], *further, *others]


def _under_frozen_randomness(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings, with a value's distance from eager put down to its frozen random numbers."""
    frozen = {
        finding.subject for finding in findings if finding.kind == "frozen_randomness" and finding.severity == "fail"
    }
    grouped = []
    for finding in findings:
        if finding.kind == "new_distance" and finding.subject in frozen:
            grouped.append(dataclasses.replace(finding, caused_by="randomness", fix=""))
        else:
            grouped.append(finding)
    return grouped


def with_causes(given: Sequence[Finding], now: Measurement, lost_a_graph: bool) -> list[Finding]:
    """Return the findings with `caused_by` set, sorted with causes first and then by severity."""
    findings = _under_frozen_randomness(given)
    for check in _deepest_cause_first():
        causes = [
            finding
            for finding in findings
            if finding.check == check and finding.severity == "fail" and finding.caused_by is None
        ]
        if not causes:
            continue
        for index, finding in enumerate(findings):
            may_be_effect = (
                finding.check in CHECKS[check].explains and not finding.caused_by and finding.severity != "info"
            )
            if may_be_effect and not all(_stands_alone(finding, cause, now, lost_a_graph) for cause in causes):
                findings[index] = dataclasses.replace(finding, caused_by=check)
    _group_within_checks(findings)
    return most_urgent_first(_with_logging_grouped(findings))


def most_urgent_first(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings sorted with causes before their effects, and then by severity."""
    return sorted(findings, key=lambda finding: (finding.caused_by is not None, _SEVERITY_ORDER[finding.severity]))


def ungroup_orphans(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings, with each failure standing alone again if its cause no longer fails."""
    failing = {finding.check for finding in findings if finding.severity == "fail" and finding.caused_by is None}
    ungrouped = []
    for finding in findings:
        if finding.severity == "fail" and finding.caused_by not in failing:
            ungrouped.append(dataclasses.replace(finding, caused_by=None))
        else:
            ungrouped.append(finding)
    return _with_logging_grouped(ungrouped)
