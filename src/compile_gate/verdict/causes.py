"""Putting each cost under its cause, so that one cause is one finding."""

import dataclasses
import functools
from collections.abc import Sequence

from compile_gate.config.checks import CHECKS
from compile_gate.schema.measurement import Measurement
from compile_gate.schema.results import Finding

_RANK = {"fail": 0, "warn": 1, "info": 2}


@functools.cache
def _deepest_cause_first() -> list[str]:
    """Each check comes after all that can explain it, and otherwise in the order of the table."""
    left, order = list(CHECKS), []
    while left:
        order.append(next(check for check in left if not any(check in CHECKS[other].explains for other in left)))
        left.remove(order[-1])
    return order


def _stands_alone(finding: Finding, cause: Finding, now: Measurement, lost_a_graph: bool) -> bool:
    """Whether a finding is reported by itself although the cause's check could explain it."""
    match cause.check, finding.check:
        case "numerics", "recompiles":  # a wrong value explains only that outputs do not repeat
            return finding.acceptable or finding.location is not None
        case "graph_breaks", "recompiles":
            events = (*(now.recompiles or ()), *filter(None, [now.unsettled]))
            return not any(event.on_break_result and event.location == finding.location for event in events)
        case "flops", "fallback":  # more work explains more operators, but not a lost graph
            return not finding.acceptable or lost_a_graph
        case (_, "fallback") | ("graph_breaks", "host_syncs"):  # it is at another line than its supposed cause
            return finding.location is not None and finding.location != cause.location
        case "fallback", "recompiles":
            return cause.location is None
    return False


def _tell_as_one_story(findings: list[Finding]) -> None:
    """A further failure of the same check, without a line of its own, goes under the first."""
    leading: set[str] = set()
    for index, finding in enumerate(findings):
        if CHECKS[finding.check].one_story and finding.severity == "fail" and finding.caused_by is None:
            follows = finding.location is None and (finding.acceptable or finding.check == "fallback")
            if finding.check in leading and follows:
                findings[index] = dataclasses.replace(finding, caused_by=finding.check)
            leading.add(finding.check)


def with_causes(given: Sequence[Finding], now: Measurement, lost_a_graph: bool) -> list[Finding]:
    """The findings with `caused_by` set: causes first, and the most severe first."""
    findings = list(given)
    for check in _deepest_cause_first():
        causes = [f for f in findings if f.check == check and f.severity == "fail" and f.caused_by is None]
        for index, finding in enumerate(findings if causes else ()):
            open_cost = finding.check in CHECKS[check].explains and not finding.caused_by and finding.severity != "info"
            if open_cost and not all(_stands_alone(finding, cause, now, lost_a_graph) for cause in causes):
                findings[index] = dataclasses.replace(finding, caused_by=check)
    _tell_as_one_story(findings)
    return sorted(findings, key=lambda finding: (finding.caused_by is not None, _RANK[finding.severity]))
