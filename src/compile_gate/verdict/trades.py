"""Turns a rise in a proxy for wall time into a warning, if the same change gains enough elsewhere.

The proxies are device time and some counts, such as kernels. The gains are less wall time, memory or FLOPs.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from compile_gate.checks.registry import check_named
from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.check import Group
from compile_gate.checks.shared.context import CheckContext, Outcome, StandIn
from compile_gate.checks.timing.comparisons import TimedCase
from compile_gate.schema.results import Failure, Figure, Finding
from compile_gate.schema.timing import DEVICE_TIME, WALL_TIME
from compile_gate.text.quantities import show
from compile_gate.text.wording import listed


def _has_new_uncounted_ops(context: CheckContext) -> bool:
    """Whether an operator without a FLOP formula is new. FLOPs also fall when a matrix product moves into one."""
    now, before = context.now.flops, context.baseline.flops
    return bool(now and before and set(now.uncounted) - set(before.uncounted))


def _gains(outcomes: Sequence[Outcome | Failure], context: CheckContext) -> list[Figure]:
    """Return the improved figures that can offset a rise.

    There are none if the call may be slower, or if a check of correctness or of compilation failed.
    """
    figures = [outcome for outcome in outcomes if isinstance(outcome, Figure)]
    failed = {outcome.check for outcome in outcomes if isinstance(outcome, Finding) and outcome.severity == "fail"}
    if any(check_named(check).group in (Group.RIGHT, Group.COMPILED) for check in failed):
        return []
    times = {figure.name: figure.status for figure in figures if figure.check == "latency"}
    if times.get(WALL_TIME) == "better":  # only this offsets more device time, such as a CUDA graph's copies
        times.pop(DEVICE_TIME, None)
    if "worse" in times.values() or "inconclusive" in (times.get(WALL_TIME), times.get(DEVICE_TIME)):
        return []
    offsetting = {"memory"} if _has_new_uncounted_ops(context) else {"memory", "flops"}
    better = (figure for figure in figures if figure.status == "better")
    # A stage that got faster proves nothing of the whole call.
    return [figure for figure in better if figure.check in offsetting or figure.check == figure.name == "latency"]


def _allowed_rise(gain: Figure) -> float:
    """Return the largest factor by which a proxy may rise in return for this gain."""
    assert gain.baseline is not None
    if gain.check == "latency":
        return waivers.LESS_WORK.bound
    waiver = waivers.LESS_WORK if gain.check == "flops" else waivers.LESS_MEMORY
    fell_by = gain.baseline / gain.now if gain.now else math.inf
    return min(fell_by, waiver.bound)


def _describe_gains(gains: Sequence[Figure]) -> str:
    """Return a clause that lists how far each figure fell."""
    falls = []
    for gain in gains:
        assert gain.baseline is not None
        falls.append(f"{gain.name} fell from {show(gain.baseline, gain.unit)} to {show(gain.now, gain.unit)}")
    return listed(falls)


def _weigh_against_gains(stand_in: StandIn, gains: Sequence[Figure]) -> Finding:
    """Return the finding for a rise: a warning if a gain offsets it, and otherwise at its own severity."""
    rise = stand_in.rise
    if not gains:
        return rise
    most = max(map(_allowed_rise, gains))
    if stand_in.factor <= most:
        details = (f"The change pays for that: {_describe_gains(gains)}.", *rise.details)
        return dataclasses.replace(rise, severity="warn", details=details, fix="")
    shortfall = f"The change pays for no more than {show(most, 'x')} as much: {_describe_gains(gains)}."
    return dataclasses.replace(rise, details=(*rise.details, shortfall))


def _may_be_faster(outcomes: Sequence[Outcome | Failure], context: CheckContext) -> bool:
    """Whether wall time fell by more than the tolerance since the baseline, without counting as a gain."""
    for figure in outcomes:
        if isinstance(figure, Figure) and (figure.check, figure.name) == ("latency", WALL_TIME) and figure.baseline:
            has_fallen = figure.now * (1 + context.rules.latency.tolerance) < figure.baseline
            return has_fallen and figure.status != "better"
    return False


def settled(outcomes: Sequence[Outcome | Failure], context: CheckContext) -> Iterator[Outcome | Failure]:
    """Yield the outcomes, with each `StandIn` turned into its finding, which only warns if a gain offsets it.

    If a rise fails while the call may be faster, ask for a paired run, which can prove that gain.
    """
    gains = _gains(outcomes, context)
    for outcome in outcomes:
        if not isinstance(outcome, StandIn):
            yield outcome
            continue
        finding = _weigh_against_gains(outcome, gains)
        yield finding
        if finding.severity == "fail" and context.now.timing and _may_be_faster(outcomes, context):
            yield from TimedCase(context, context.now.timing).request_pair()
