"""Some counts, and device time, stand in for wall time. A change that pays for a rise in them only warns."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.context import CheckContext, Outcome, StandIn
from compile_gate.config.checks import CHECKS, Group
from compile_gate.schema.results import Failure, Figure, Finding
from compile_gate.schema.timing import DEVICE_TIME, WALL_TIME
from compile_gate.text.quantities import show
from compile_gate.text.wording import listed


def _hides_work(context: CheckContext) -> bool:
    """FLOPs also fall when a product moves into an operator that has no formula."""
    now, before = context.now.flops, context.before.flops if context.before else None
    return bool(now and before and set(now.uncounted) - set(before.uncounted))


def _gains(outcomes: Sequence[Outcome | Failure], context: CheckContext) -> list[Figure]:
    """What the change bought. Nothing counts if it may be slower, or if it broke or lost some compilation."""
    figures = [each for each in outcomes if isinstance(each, Figure)]
    failed = {each.check for each in outcomes if isinstance(each, Finding) and each.severity == "fail"}
    if any(CHECKS[check].group in (Group.RIGHT, Group.COMPILED) for check in failed):
        return []
    times = {figure.name: figure.status for figure in figures if figure.check == "latency"}
    if times.get(WALL_TIME) == "better":  # only that pays for more device time, as it does for a CUDA graph's copies
        times.pop(DEVICE_TIME, None)
    if "worse" in times.values() or "inconclusive" in (times.get(WALL_TIME), times.get(DEVICE_TIME)):
        return []
    paying = {"memory"} if _hides_work(context) else {"memory", "flops"}
    better = (figure for figure in figures if figure.status == "better")
    # A stage that got faster proves nothing of the whole call.
    return [figure for figure in better if figure.check in paying or figure.check == figure.name == "latency"]


def _pays_for(gain: Figure) -> float:
    """The largest factor by which a stand-in may rise in return for this gain."""
    assert gain.baseline is not None
    if gain.check == "latency":
        return waivers.FASTER_CALL.bound
    waiver = waivers.FEWER_FLOPS if gain.check == "flops" else waivers.LESS_MEMORY
    fell_by = gain.baseline / gain.now if gain.now else math.inf
    return min(fell_by, waiver.bound)


def _falls(gains: Sequence[Figure]) -> str:
    falls = []
    for gain in gains:
        assert gain.baseline is not None
        falls.append(f"{gain.name} fell from {show(gain.baseline, gain.unit)} to {show(gain.now, gain.unit)}")
    return listed(falls)


def _settled(stand_in: StandIn, gains: Sequence[Figure]) -> Finding:
    rise = stand_in.rise
    if not gains:
        return rise
    most = max(map(_pays_for, gains))
    if stand_in.factor <= most:
        details = (f"The change pays for that: {_falls(gains)}.", *rise.details)
        return dataclasses.replace(rise, severity="warn", details=details, fix="")
    shortfall = f"The change pays for no more than {show(most, 'x')} as much: {_falls(gains)}."
    return dataclasses.replace(rise, details=(*rise.details, shortfall))


def settled(outcomes: Sequence[Outcome | Failure], context: CheckContext) -> Iterator[Outcome | Failure]:
    """The outcomes, with each `StandIn` turned into its finding: a warning that shows the trade, if there is one."""
    gains = _gains(outcomes, context)
    for outcome in outcomes:
        yield _settled(outcome, gains) if isinstance(outcome, StandIn) else outcome
