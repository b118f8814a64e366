"""The `speedup` check: compares the compiled build's time with eager's, timed in alternation."""

import dataclasses
import math
from statistics import geometric_mean

from compile_gate.checks.shared.amounts import describe_missed_budget, over_budget
from compile_gate.checks.shared.check import (
    DEVICE_LOAD,
    GRAPH_SIZE,
    NEEDED_TO_TIME,
    TIMES,
    Canary,
    Check,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, LookedAt, Outcomes
from compile_gate.checks.timing import statistics
from compile_gate.checks.timing.comparisons import TimedCase
from compile_gate.schema.results import Figure, Status
from compile_gate.schema.variants import Trait
from compile_gate.text.quantities import show


def _inverse(speedups: tuple[float, ...]) -> list[float]:
    """Return the reciprocals of the speedups, so that more is worse, as it is for a time."""
    return [1 / speedup for speedup in speedups]


def _advice(context: CheckContext) -> str:
    """Return what to try when the compiled build is slower than eager."""
    graphs = context.now.cudagraphs
    if not context.now.environment.cuda:
        return (
            'A compiled call costs more than it saves: compile more at once, or on CUDA try `mode="reduce-overhead"`.'
        )
    if graphs and graphs.replays_per_call:
        return "Even with CUDA graphs the call costs more than it saves: compile a larger region, or none."
    return 'Launches outweigh the work: try `mode="reduce-overhead"`, which replays them as one CUDA graph.'


def _compiled_slowed(timed: TimedCase) -> bool:
    """Whether the compiled build itself got slower, against the base revision if timed or else the baseline.

    A speedup also falls when eager gets faster, or when the base revision was already slower. Neither is a regression
    of this change.
    """
    assert timed.stored
    rules, before_us = timed.context.rules, timed.stored.timings[1].subject.latency_us
    ratios = timed.timing.base_ratios or [timed.timing.subject.latency_us / before_us]
    tolerance = min(rules.latency.tolerance, rules.speedup.tolerance)
    return geometric_mean(ratios) - 1 > max(tolerance, rules.latency.floor / before_us)


def judge(context: CheckContext) -> Outcomes:
    """Compare the speedup with the baseline's and the rule's minimum. Without a minimum, warn if eager is faster."""
    timing, rule = context.now.timing, context.rules.speedup
    if timing is None or not timing.speedups:
        return
    yield LookedAt(count=timing.processes, unit="process")
    timed, now = TimedCase(context, timing), geometric_mean(timing.speedups)
    low, high = (1 + bound for bound in statistics.against_value(timing.speedups, 1.0, timed.noise).interval())
    status: Status = "new"
    before = detectable = None
    if timed.stored and (earlier := timed.stored.timings[1].speedups):
        noise = dataclasses.replace(timed.noise, drift=timed.stored.drift(of_a_ratio=True))
        estimate = statistics.against_stored(_inverse(timing.speedups), _inverse(earlier), noise)
        limit = -math.log1p(-min(rule.tolerance, 0.99))
        change = timed.against_stored(estimate, limit, timed.stored.timings[1].subject.latency_us)
        before, status, detectable = geometric_mean(earlier), timed.status(change), timed.detectable(change)
        claim = f"Speedup over eager fell from {show(before, 'x')} to {show(now, 'x')}."
        if status in ("worse", "inconclusive") and not _compiled_slowed(timed):
            status = "unchanged"
        elif status == "worse":
            yield context.finding("speedup", "regressed", claim, subject="speedup", acceptable=True)
        elif status == "inconclusive":
            yield from timed.undecided("speedup", "speedup", claim, change)
    if rule.min:
        change = timed.against_budget(_inverse(timing.speedups), 1 / rule.min)
        met = timed.status(change)
        if met == "worse":
            yield over_budget(context, "speedup", "speedup", now, rule.min, "x")
        elif met == "inconclusive":
            claim = describe_missed_budget("speedup", now, rule.min, "x")
            yield from timed.undecided("speedup", "speedup budget", claim, change)
        if met in ("worse", "inconclusive") and status != "worse":
            status = met
    # A single process cannot show how much the ratio varies, so then it must be below 1 by the tolerance too.
    elif high < (1 if timing.processes > 1 else 1 - rule.tolerance) and not context.now.fallbacks:
        message = f"Compiled is slower than eager: {show(now, 'x')} its speed."
        yield context.finding("speedup", "slower_than_eager", message, severity="warn", fix=_advice(context))
    yield Figure(
        check="speedup",
        name="speedup",
        unit="x",
        now=now,
        baseline=before,
        low=low,
        high=high,
        allowed=f"{show(rule.tolerance, '%')} less" + (f", ≥ {show(rule.min, 'x')}" if rule.min else ""),
        detectable=detectable,
        status=status,
    )


CHECK = Check(
    name="speedup",
    group=Group.COST,
    judge=judge,
    figures=(TIMES, DEVICE_LOAD, GRAPH_SIZE),
    canaries=(Canary("sleepy"),),
    needs=(Trait.COMPILED, *NEEDED_TO_TIME),
)
