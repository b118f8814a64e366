"""`speedup`: compiled against eager, timed in alternation."""

import math
from collections.abc import Iterator
from statistics import geometric_mean

from compile_gate.judge.amounts import over_budget
from compile_gate.judge.evidence import Evidence, Headline, LookedAt, Outcomes
from compile_gate.judge.timing import statistics
from compile_gate.judge.timing.verdicts import TimedCase, limit_of
from compile_gate.records.measurement import Facts
from compile_gate.records.quantities import show, show_change
from compile_gate.records.results import Figure, Status


def _inverse(speedups: tuple[float, ...]) -> list[float]:
    """So that more is worse, as for a time."""
    return [1 / each for each in speedups]


def _advice(evidence: Evidence) -> str:
    graphs = evidence.now.cudagraphs
    if not evidence.now.environment.cuda:
        return (
            'A compiled call costs more than it saves: compile more at once, or on CUDA try `mode="reduce-overhead"`.'
        )
    if graphs and graphs.replays_per_call:
        return "Even with CUDA graphs the call costs more than it saves: compile a larger region, or none."
    return 'Launches outweigh the work: try `mode="reduce-overhead"`, which replays them as one CUDA graph.'


def _compiled_slowed(timed: TimedCase) -> bool:
    """A speedup also falls when eager gets faster, or when the base has drifted. Neither is this change's fault."""
    assert timed.stored
    rule, before_us = timed.evidence.rules.latency, timed.stored.subject.latency_us
    ratios = timed.timing.base_ratios or [timed.timing.subject.latency_us / before_us]
    return math.log(geometric_mean(ratios)) > limit_of(
        min(rule.tolerance, timed.evidence.rules.speedup.tolerance), rule.floor, before_us
    )


def judge(evidence: Evidence, check: str) -> Outcomes:
    timing, rule = evidence.now.timing, evidence.rules.speedup
    if timing is None or not timing.speedups:
        return
    yield LookedAt(count=timing.processes, unit="process")
    timed, now = TimedCase(evidence, timing), geometric_mean(timing.speedups)
    low, high = (1 + bound for bound in statistics.against_value(timing.speedups, 1.0, timed.noise).interval())
    status: Status = "new"
    before = detectable = None
    if timed.stored and timed.stored.speedups:
        before, limit = geometric_mean(timed.stored.speedups), -math.log1p(-min(rule.tolerance, 0.99))
        estimate = statistics.against_stored(_inverse(timing.speedups), _inverse(timed.stored.speedups), timed.noise)
        status, detectable = timed.status(estimate, limit), estimate.detectable(limit, timed.alpha, timed.most)
        claim = f"Speedup over eager fell from {show(before, 'x')} to {show(now, 'x')}."
        if status in ("worse", "inconclusive") and not _compiled_slowed(timed):
            status = "unchanged"
        elif status == "worse":
            yield evidence.finding("speedup", claim, acceptable=True)
        elif status == "inconclusive":
            yield from timed.undecided("speedup", claim, estimate, limit)
    if rule.min:
        estimate = statistics.against_value(_inverse(timing.speedups), 1 / rule.min, timed.noise)
        finding, met = (
            over_budget(evidence, "speedup", "speedup", now, rule.min, "x", "under"),
            timed.status(estimate, 0.0),
        )
        if met in ("worse", "inconclusive"):
            status = "worse" if "worse" in (met, status) else met
            yield from [finding] if met == "worse" else timed.undecided("speedup", finding.message, estimate, 0.0)
    elif high < 1 and not evidence.now.fallbacks:
        message = f"Compiled is slower than eager: {show(now, 'x')} its speed."
        yield evidence.finding("speedup", message, severity="warn", fix=_advice(evidence))
    yield Figure(
        check="speedup",
        name="speedup",
        unit="x",
        now=now,
        baseline=before,
        low=low,
        high=high,
        allowed=show_change(-rule.tolerance) + (f", ≥ {show(rule.min, 'x')}" if rule.min else ""),
        detectable=detectable,
        status=status,
    )


def headlines(facts: Facts) -> Iterator[Headline]:
    yield from ()  # it follows from the times, which `latency` lists
