"""Running every check on one case, and putting each cost under its cause."""

import dataclasses
from collections.abc import Callable
from functools import partial

from compile_gate.judge.checks import (
    baseline,
    compile_cost,
    cudagraphs,
    custom,
    fallback,
    flops,
    graph_breaks,
    host_syncs,
    kernels,
    latency,
    memory,
    recompiles,
    speedup,
    values,
)
from compile_gate.judge.evidence import Evidence, More, Outcomes
from compile_gate.records.measurement import FROM_A_BREAK
from compile_gate.records.names import CHECKS, RIGHT
from compile_gate.records.record import Record
from compile_gate.records.results import Failure, Figure, Finding

JUDGES: dict[str, Callable[[Evidence], Outcomes]] = {
    **{check: partial(values.judge, check=check) for check in RIGHT},
    "fallback": fallback.judge,
    "graph_breaks": graph_breaks.judge,
    "recompiles": recompiles.judge,
    "cudagraphs": cudagraphs.judge,
    "host_syncs": host_syncs.judge,
    "kernels": kernels.judge,
    "memory": memory.judge,
    "flops": flops.judge,
    "compile_cost": compile_cost.judge,
    "latency": latency.judge,
    "speedup": speedup.judge,
    "custom": custom.judge,
    "baseline": baseline.judge,
}

_TIMES = ("latency", "speedup")
_COSTS = ("kernels", "memory", "compile_cost", *_TIMES)
_ONE_STORY = ("fallback", "cudagraphs", "kernels", "memory", "compile_cost")
# The deepest cause first, each with what it explains.
_EXPLAINS = {
    "numerics": ("gradients", "state", "randomness", "recompiles"),
    "randomness": ("gradients", "state"),
    "gradients": ("state",),
    "graph_breaks": ("fallback", "recompiles", "cudagraphs", "host_syncs", *_COSTS),
    "flops": ("fallback", *_COSTS),
    "fallback": ("recompiles", "cudagraphs", *_COSTS),
    "recompiles": _COSTS,
    "cudagraphs": ("host_syncs", *_COSTS),
    "host_syncs": ("kernels", *_TIMES),
    "compile_cost": ("kernels", "memory", *_TIMES),
    "kernels": ("memory", *_TIMES),
    "memory": _TIMES,
    "latency": ("speedup",),
}


class Judgement(Record):
    findings: tuple[Finding, ...]
    figures: tuple[Figure, ...]
    errors: tuple[Failure, ...]
    more: More | None


def _stands_alone(finding: Finding, cause: Finding) -> bool:
    """A line of its own is a cause of its own, unless the cause's line has no more to say."""
    if finding.check == "recompiles" and cause.check == "numerics":
        return finding.acceptable or finding.location is not None
    if finding.check == "recompiles" and cause.check == "graph_breaks":
        return FROM_A_BREAK not in finding.message
    if finding.check == "fallback" and cause.check == "flops":  # more work explains more operators, not a lost graph
        return not finding.acceptable or bool(finding.fix)
    if finding.check == "fallback" or (finding.check == "host_syncs" and cause.check == "graph_breaks"):
        return finding.location is not None and finding.location != cause.location
    return cause.check == "fallback" and finding.check == "recompiles" and cause.location is None


def _with_causes(findings: list[Finding]) -> list[Finding]:
    for check, explained in _EXPLAINS.items():
        causes = [f for f in findings if f.check == check and f.severity == "fail" and f.caused_by is None]
        if causes:
            findings = [
                dataclasses.replace(finding, caused_by=check)
                if finding.check in explained
                and finding.caused_by is None
                and finding.severity != "info"
                and not all(_stands_alone(finding, cause) for cause in causes)
                else finding
                for finding in findings
            ]
    # One finding: figures of one check that rise together, and a fallback or a partition without a line of its own
    # beside another.
    leading: set[str] = set()
    for index, finding in enumerate(findings):
        if finding.check in _ONE_STORY and finding.severity == "fail" and finding.caused_by is None:
            if (
                finding.check in leading
                and finding.location is None
                and (finding.acceptable or finding.check == "fallback")
            ):
                findings[index] = dataclasses.replace(finding, caused_by=finding.check)
            leading.add(finding.check)
    rank = {"fail": 0, "warn": 1, "info": 2}
    return sorted(findings, key=lambda finding: (finding.caused_by is not None, rank[finding.severity]))


def judge_case(evidence: Evidence) -> Judgement:
    outcomes = [outcome for check in CHECKS if check in evidence.checks for outcome in JUDGES[check](evidence)]
    findings = list(dict.fromkeys(outcome for outcome in outcomes if isinstance(outcome, Finding)))
    errors = []
    for missing in evidence.now.missing:
        message = f"`{missing.check}` could not be measured: {missing.reason}."
        if missing.blind:
            errors.append(Failure(phase="probe", message=message))
        elif missing.check in evidence.checks:
            findings.append(evidence.finding(missing.check, message, severity="warn"))
    requests = [outcome for outcome in outcomes if isinstance(outcome, More)]
    return Judgement(
        findings=tuple(_with_causes(findings)),
        figures=tuple(outcome for outcome in outcomes if isinstance(outcome, Figure)),
        errors=tuple(errors),
        more=max(requests, key=lambda more: (more.paired, more.processes), default=None),
    )
