"""The `latency` check: compares wall, device and stage times with the baseline, the base revision and budgets."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from compile_gate.checks import host_work
from compile_gate.checks.shared import autotuning, waivers
from compile_gate.checks.shared.amounts import describe_missed_budget, diff, over_budget
from compile_gate.checks.shared.check import (
    DEVICE_LOAD,
    GRAPH_SIZE,
    NEEDED_TO_TIME,
    SHARES,
    TIMES,
    Canary,
    Check,
    Group,
)
from compile_gate.checks.shared.context import (
    CheckContext,
    Headline,
    LookedAt,
    MoreProcesses,
    NotMeasured,
    Outcomes,
    StandIn,
)
from compile_gate.checks.timing import statistics
from compile_gate.checks.timing.comparisons import TimeChange, TimedCase
from compile_gate.schema.measurement import BaselineData, differences
from compile_gate.schema.results import Figure
from compile_gate.schema.timing import DEVICE_TIME, WALL_TIME, Series
from compile_gate.text.quantities import show, show_change
from compile_gate.text.wording import capital, quote


def _times_by_figure(series: Series | None) -> dict[str, Sequence[float]]:
    """Return the time in each process, for each timed figure by name."""
    if series is None:
        return {}
    stages = {f"stage {quote(name)}": times for name, times in series.stages_us.items()}
    return {WALL_TIME: series.typical_us, **({DEVICE_TIME: series.device_us} if series.device_us else {}), **stages}


def _baseline_times(context: CheckContext) -> Series | None:
    """Return the baseline's times if they come from the same kind of device, even if the CPU was another."""
    before = context.before
    is_same = before and before.environment.device == context.now.environment.device
    return before.timing.subject if before and before.timing and is_same else None


def _change_from_baseline(timed: TimedCase, name: str) -> TimeChange | None:
    """Return how one time changed against the stored baseline, or None if the two cannot be compared."""
    now, before = (
        _times_by_figure(timed.timing.subject)[name],
        _times_by_figure(_baseline_times(timed.context)).get(name),
    )
    if not before:
        return None
    before_us = geometric_mean(before)
    limit = timed.limit(before_us)
    if name == DEVICE_TIME:
        estimate = statistics.against_stored(now, before, statistics.KERNELS)
        return timed.against_stored(estimate, limit, before_us, on_device=True)
    if timed.stored:
        return timed.against_stored(timed.stored.estimate(now, before, limit), limit, before_us)
    # Another machine with the same GPU explains only a bounded slowdown. Two kinds of CPU can differ by any factor.
    noise = dataclasses.replace(timed.noise, drift=waivers.UNSTEADY_GPU_DRIFT.bound)
    estimate = statistics.against_stored(now, before, noise)
    if timed.context.now.environment.cuda and estimate.is_past_all_doubt(limit):
        return TimeChange("stored", estimate, limit)
    return None


def _change_from_base_revision(timed: TimedCase, name: str) -> TimeChange | None:
    """Return how one time changed against the base revision, or None if that was not timed side by side."""
    if not (base := _times_by_figure(timed.timing.base).get(name)):
        return None
    times = _times_by_figure(timed.timing.subject)[name][-len(base) :]
    ratios = (
        timed.timing.base_ratios
        if name == WALL_TIME
        else [us / base_us for us, base_us in zip(times, base, strict=True)]
    )
    estimate = statistics.against_value(ratios, 1.0, statistics.KERNELS if name == DEVICE_TIME else timed.noise)
    return TimeChange("paired", estimate, timed.limit(geometric_mean(base)))


def _request_paired_run(timed: TimedCase) -> Iterator[MoreProcesses]:
    """Ask to time the base revision side by side, if that is possible and has not been done.

    Do not ask if packages changed since the baseline and its times can be used. Both revisions run with today's
    packages, so a paired run would hide a slowdown that a package caused.
    """
    context = timed.context
    if context.pairing == "base" and context.before and not timed.timing.base and not context.final:
        other_software = differences(context.before.environment.software(), context.now.environment.software())
        before = _baseline_times(context)
        has_stored_times = timed.stored or (before and before.device_us)
        yield from () if other_software and has_stored_times else [MoreProcesses(processes=1, paired=True)]


def _details(timed: TimedCase, name: str, change: TimeChange) -> tuple[str, ...]:
    """Return the details of a slowdown: the kernels whose device time moved, or whether eager slowed too."""
    if name == DEVICE_TIME and (before := timed.timing.base or _baseline_times(timed.context)):
        kernels_us, kernels = timed.timing.subject.kernels_us, timed.context.now.kernels
        # These kernels still run, but are too short to have a listed time.
        too_light = kernels.families.keys() - kernels_us.keys() if kernels else ()
        return diff(
            {family: us for family, us in before.kernels_us.items() if family not in too_light}, kernels_us, "us"
        )
    if name != WALL_TIME or not timed.stored or timed.stored.eager_change is None:
        return ()
    eager = math.expm1(timed.stored.eager_change - (timed.stored.host_change or 0))
    if eager > change.limit:
        return (f"Eager got slower too ({show_change(eager)}): the code does more work, or the machine is slower.",)
    return (f"Only the compiled build got slower; eager moved by {show_change(eager)}.",)


def _figure(timed: TimedCase, name: str, now_us: float, change: TimeChange, allowed: str) -> Figure:
    """Return the report's row for one time, with its status and the smallest detectable slowdown."""
    row = Figure(check="latency", name=name, unit="us", now=now_us, allowed=allowed, basis=change.basis)
    return dataclasses.replace(row, detectable=timed.detectable(change), status=timed.status(change))


def _report_change(timed: TimedCase, name: str, now_us: float, change: TimeChange) -> Outcomes:
    """Yield the figure for one change in time, and a finding if it is worse or inconclusive."""
    before_us, status = now_us / math.exp(change.estimate.mean), timed.status(change)
    method = ", timed beside the base revision" if change.basis == "paired" else ""
    cpu_change = math.expm1(timed.stored.host_change or 0) if timed.stored and name != DEVICE_TIME else 0
    if not method and abs(cpu_change) >= 0.005:
        method = f", allowing for a host that is {abs(cpu_change):.0%} {'slower' if cpu_change > 0 else 'faster'} today"
    moved = f"from {show(before_us, 'us')} to {show(now_us, 'us')} ({show_change(now_us / before_us - 1)})"
    claim = f"{name} went {moved}{method}."
    if status == "worse":
        rise = timed.context.finding(
            "latency", "regressed", capital(claim), subject=name, details=_details(timed, name, change), acceptable=True
        )
        yield StandIn(rise=rise, factor=now_us / before_us) if name == DEVICE_TIME else rise
    elif status == "inconclusive":
        yield from timed.undecided("latency", name, claim, change)
    low, high = change.estimate.interval()
    figure = _figure(timed, name, now_us, change, f"{show(math.expm1(change.limit), '%')} more")
    yield dataclasses.replace(figure, baseline=before_us, low=low, high=high)


def _report_other_hardware(timed: TimedCase, now_us: float) -> Outcomes:
    """Report that wall time was not compared, because the baseline comes from other hardware.

    With the same GPU, device time and the count of host calls are gated in its place, so this is only a note unless the
    wall time is far longer. A paired run is requested if those figures may miss a slowdown.
    """
    context, before = timed.context, _baseline_times(timed.context)
    has_device_time = before and before.device_us and timed.timing.subject.device_us
    is_covered = before and has_device_time and now_us < waivers.OTHER_HOST.bound * before.latency_us
    if not is_covered or autotuning.compare(context.now, context.before) == "other graph" or host_work.moved(context):
        yield from _request_paired_run(timed)
    if is_covered:
        message = "The host is not the baseline's, so device time was compared, and wall time was not."
        yield context.finding("baseline", "other_host", message, severity="info")
        return
    yield context.finding(
        "latency",
        "other_hardware",
        "Wall time was not compared: the baseline comes from other hardware.",
        severity="warn",
        details=tuple(map(quote, timed.other_hardware)),
        fix="Give each kind of machine its own `--runner`, or pass `--base REF` for a paired run.",
    )


def _compare_time(timed: TimedCase, name: str) -> Outcomes:
    """Compare one time with the base revision's if that was timed, or else with the baseline's.

    A slowdown against the baseline asks for a paired run. If the base revision is as slow, it is reported as drift.
    """
    context, now_us = timed.context, geometric_mean(_times_by_figure(timed.timing.subject)[name])
    stored, paired = _change_from_baseline(timed, name), _change_from_base_revision(timed, name)
    stored_slowdown = stored if stored and stored.estimate.mean > stored.limit else None
    yield from _request_paired_run(timed) if stored_slowdown else ()
    if change := paired or stored:
        yield from _report_change(timed, name, now_us, change)
    else:
        yield Figure(check="latency", name=name, unit="us", now=now_us)
    if paired and stored_slowdown and name in (WALL_TIME, DEVICE_TIME) and paired.estimate.mean <= paired.limit:
        estimate = stored_slowdown.estimate
        message = (
            f"Drift on the base: {name} is {show_change(math.expm1(estimate.mean))} against the stored baseline, "
            "but the base revision is as slow today. This change is not the cause."
        )
        proven = estimate.mean > estimate.needed(stored_slowdown.limit, timed.alpha)
        yield context.finding(
            "latency", "base_drifted", message, subject=name, severity="warn" if proven else "info", inherited=True
        )
    elif not change and name == DEVICE_TIME:
        yield from context.newer_than_the_baseline(None) if _baseline_times(context) else ()
    elif not change and name == WALL_TIME and timed.other_hardware:
        yield from _report_other_hardware(timed, now_us)
    elif not change and (name == WALL_TIME or timed.stored):
        yield from _request_paired_run(timed) if name == WALL_TIME else ()
        yield from context.unrecorded("latency", None)


def _check_budget(timed: TimedCase, name: str, times: Sequence[float], budget_us: float) -> Outcomes:
    """Compare one time with its budget."""
    change, now_us = timed.against_budget(times, budget_us), geometric_mean(times)
    status = timed.status(change)
    if status == "worse":
        yield over_budget(timed.context, "latency", name, now_us, budget_us, "us")
    elif status == "inconclusive":
        claim = describe_missed_budget(name, now_us, budget_us, "us")
        yield from timed.undecided("latency", f"{name} budget", claim, change)
    yield _figure(timed, f"{name} budget", now_us, change, f"≤ {show(budget_us, 'us')}")


def judge(context: CheckContext) -> Outcomes:
    """Compare each time with earlier times and with its budget, and report what could not be timed."""
    if context.now.timing is None:
        return
    timed, rule = TimedCase(context, context.now.timing), context.rules.latency
    subject = timed.timing.subject
    yield LookedAt(count=timed.timing.processes, unit="process")
    for name in context.now.about.stages if context.now.about else ():
        if name not in subject.stages_us:
            yield NotMeasured(
                reason=f"the stage {quote(name)} never ran outside a compiled graph, where timing it would add a break",
                fix="Compile the stages one by one, or use `Reported`.",
            )
    stored = context.before.timing.subject.stages_us if context.before and context.before.timing else {}
    for name in rule.max_stage:
        if name in stored and name not in subject.stages_us:
            message = f"Stage {quote(name)} has a budget, and is no longer timed."
            yield context.finding("latency", "stage_gone", message, subject=name, acceptable=True)
    if problem := timed.timing.device_problem:
        yield NotMeasured(reason=f"there is no device time, since {problem}")
    for name in _times_by_figure(subject):
        yield from _compare_time(timed, name)
    budgets = [("latency", subject.typical_us, rule.max), ("p95 latency", subject.p95_us, rule.max_p95)]
    budgets += [(f"stage {quote(name)}", times, rule.max_stage.get(name)) for name, times in subject.stages_us.items()]
    for name, times, budget_us in budgets:
        if budget_us is not None:
            yield from _check_budget(timed, name, times, budget_us)
    if context.before is None and timed.timing.disturbances:
        message = "The machine was disturbed, so these times would make a lenient baseline."
        yield context.finding("latency", "disturbed", message, severity="warn", details=timed.timing.disturbances)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the wall time, the device time and the time of each stage."""
    if data.timing:
        yield Headline(name="latency", value=data.timing.subject.latency_us, unit="us")
        if data.timing.subject.busy_us:
            yield Headline(name=DEVICE_TIME, value=data.timing.subject.busy_us, unit="us")
        for name, times in data.timing.subject.stages_us.items():
            yield Headline(name=f"stage {name}", value=sum(times) / len(times), unit="us")


CHECK = Check(
    name="latency",
    group=Group.COST,
    judge=judge,
    headlines=headlines,
    figures=(TIMES, DEVICE_LOAD, GRAPH_SIZE, SHARES),
    canaries=(Canary("sleepy"),),
    needs=NEEDED_TO_TIME,
    explains=("speedup",),
)
