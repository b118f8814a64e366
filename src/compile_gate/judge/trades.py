"""Some counts, and device time, stand in for wall time. A change that pays for a rise in them only warns."""

import dataclasses
from collections.abc import Iterator, Sequence

from compile_gate.judge.evidence import Evidence, Outcome, StandIn
from compile_gate.records.checks import CHECKS, Group
from compile_gate.records.quantities import show
from compile_gate.records.results import Failure, Figure, Finding
from compile_gate.records.timing import DEVICE_TIME, WALL_TIME
from compile_gate.records.wording import listed


def _hides_work(evidence: Evidence) -> bool:
    """FLOPs also fall when a product moves into an operator that has no formula."""
    now, before = evidence.now.flops, evidence.before.flops if evidence.before else None
    return bool(now and before and set(now.uncounted) - set(before.uncounted))


def _gains(outcomes: Sequence[Outcome | Failure], evidence: Evidence) -> list[Figure]:
    """What the change bought. Nothing counts if it is slower, or if it broke or lost some of the compilation."""
    figures = [each for each in outcomes if isinstance(each, Figure)]
    failed = {each.check for each in outcomes if isinstance(each, Finding) and each.severity == "fail"}
    if any(CHECKS[check].group in (Group.RIGHT, Group.COMPILED) for check in failed):
        return []
    times = {figure.name: figure.status for figure in figures if figure.check == "latency"}
    if times.get(WALL_TIME) == "better":  # only that pays for more device time, as it does for a CUDA graph's copies
        times.pop(DEVICE_TIME, None)
    if "worse" in times.values():
        return []
    paying = {"memory"} if _hides_work(evidence) else {"memory", "flops"}
    better = (figure for figure in figures if figure.status == "better")
    # A stage that got faster proves nothing of the whole call.
    return [figure for figure in better if figure.check in paying or figure.check == figure.name == "latency"]


def _fell(gain: Figure) -> str:
    assert gain.baseline is not None
    return f"{gain.name} fell from {show(gain.baseline, gain.unit)} to {show(gain.now, gain.unit)}"


def settled(outcomes: Sequence[Outcome | Failure], evidence: Evidence) -> Iterator[Outcome | Failure]:
    """The outcomes, with each `StandIn` turned into its finding: a warning that shows the trade, if there is one."""
    gains = _gains(outcomes, evidence)
    for outcome in outcomes:
        if not isinstance(outcome, StandIn):
            yield outcome
        elif gains:
            details = (f"The change pays for that: {listed([_fell(gain) for gain in gains])}.", *outcome.rise.details)
            yield dataclasses.replace(outcome.rise, severity="warn", details=details, fix="")
        else:
            yield outcome.rise
