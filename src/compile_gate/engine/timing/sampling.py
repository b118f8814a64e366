"""Takes one sample: times the live builds in alternating blocks, and then times their kernels."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from compile_gate.engine.timing.samples import Sample, TimedAs, typical
from compile_gate.schema.protocol import Block, DeviceTime

# The length of a block. It is long compared with the timer's resolution and a process switch, and short compared with
# the changes in the speed of a shared machine.
BLOCK_S = 0.015
_MIN_ROUNDS = 3  # these are timed even if the time is spent
_ROUNDS_TO_STOP_EARLY = 8  # with fewer, the estimate of the error is too rough to stop early
_WARM_UP_S = 0.5
_STEADY_SPEEDUP = 0.02  # the warm-up ends once a block gains less than this on the one before
# The time allowed for each sample. It is longer when two revisions are compared, because that decides the verdict.
_TIMING_S = 0.8
_PAIRED_TIMING_S = 2.0
# A Llama 1B drives an H100 to its power cap within 0.1 s, and the clocks take another 0.9 s to settle. Calls shorter
# than `_HEAVY_US` wait for the CPU, or leave most of the GPU idle.
_LONG_BLOCK_S = 0.2
_SETTLING_S = 1.0
_HEAVY_US = 500
# Each pause between blocks saves power, which the GPU then spends on a higher clock. So the blocks are few and long.
_SUSTAINED_BLOCK_S = 0.5
_SUSTAINED_ROUNDS = 2
# One process on a shared CPU differs from a later one by 14%, so a stored time need be no more precise than this.
_STORED_CPU_PRECISION = 0.02
Timer = Callable[[float], Block]  # times one block that fills the given seconds


@dataclass(frozen=True)
class Timers:
    """The functions that time one live build. `on_device` is told whether to let the GPU rest between passes."""

    block: Timer
    on_device: Callable[[bool], DeviceTime]
    by_source: Callable[[], None] = lambda: None  # measures time per line; the build keeps that until its probes run
    start_profiler: Callable[[], None] = lambda: None  # does in advance the slow first step of `on_device`


class MachineWatch(Protocol):
    """Watches the machine for disturbances while builds are timed. `Interference` implements this."""

    cuda: bool

    def glance(self) -> None: ...
    def saw_power_cap(self) -> bool: ...
    def on_the_cpu(self) -> list[str]: ...
    def on_the_device(self) -> list[str]: ...


def _error_of_median(values: Sequence[float]) -> float:
    """Return the standard error of the median, estimated from the median absolute deviation."""
    middle = statistics.median(values)
    deviation = statistics.median(abs(value - middle) for value in values)
    standard_deviation = 1.4826 * deviation  # both factors hold for a normal distribution
    return 1.2533 * standard_deviation / math.sqrt(len(values))


def _warm_up(timer: Timer, clock: Callable[[], float]) -> None:
    """Run blocks until one is hardly faster than the one before, or the warm-up time is spent.

    The first block also finds how many passes fill a block.
    """
    deadline = clock() + _WARM_UP_S
    last = typical(timer(BLOCK_S).calls_us)
    while clock() < deadline:
        before = last
        last = typical(timer(BLOCK_S).calls_us)
        if last > before * (1 - _STEADY_SPEEDUP):
            return


def alternate(
    timers: Mapping[TimedAs, Timer],
    precision: float,
    seconds: float,
    between: Callable[[], None] = lambda: None,
    clock: Callable[[], float] = time.monotonic,
) -> Sample:
    """Time the builds in the order ABBA, until `seconds` are spent or the relative error is below `precision`."""
    for timer in timers.values():
        _warm_up(timer, clock)
    sample = Sample({series: [] for series in timers})
    order = list(timers)
    deadline = clock() + seconds
    rounds = 0
    while rounds < _MIN_ROUNDS or clock() < deadline:
        for series in order:
            # No verdict depends on eager's time alone, so eager is timed only in the first rounds.
            if series != "eager" or rounds < _ROUNDS_TO_STOP_EARLY or len(order) == 1:
                sample.blocks[series].append(timers[series](BLOCK_S))
        between()
        order.reverse()
        rounds += 1
        if rounds >= _ROUNDS_TO_STOP_EARLY and rounds % 2 == 0 and _error_of_median(sample.logs()) < precision:
            break
    return sample


def _time_sustained(timers: Mapping[TimedAs, Timer], between: Callable[[], None]) -> Sample:
    """Time the builds in long blocks with no pause, for calls that drive the GPU to its power cap.

    Eager goes first, because its lighter load would let the clocks rise again.
    """
    sample = Sample({series: [] for series in timers}, sustained=True)
    if "eager" in timers:
        sample.blocks["eager"] += [timers["eager"](_LONG_BLOCK_S) for _ in range(_MIN_ROUNDS)]
    order = [series for series in timers if series != "eager"]
    for series in order:
        timers[series](_SETTLING_S / len(order))
    for _ in range(_SUSTAINED_ROUNDS):
        for series in order:
            sample.blocks[series].append(timers[series](_SUSTAINED_BLOCK_S))
        between()
        order.reverse()
    return sample


def _load_if_heavy(timer: Timer) -> bool:
    """Return whether the calls are long enough to load the GPU. If so, run them until a power cap would show."""
    first = timer(BLOCK_S)  # a single pass, which is slower than those after it
    pass_us = first.wall_us * len(first.calls_us)
    if pass_us >= _LONG_BLOCK_S * 1e6:
        return True
    if typical(timer(BLOCK_S).calls_us) < _HEAVY_US:
        return False
    timer(_LONG_BLOCK_S)
    return True


def _wall_times(timers: Mapping[TimedAs, Timer], tolerance: float, watch: MachineWatch) -> Sample:
    """Measure wall times in short blocks, or in long ones if the calls drive the GPU to its power cap."""
    gated_timers = [timer for series, timer in timers.items() if series != "eager"]
    heavy = watch.cuda and bool(gated_timers) and _load_if_heavy(gated_timers[0])
    if heavy and watch.saw_power_cap():
        return _time_sustained(timers, watch.glance)
    paired = "base" in timers
    # A precision of a fifth of the tolerance is enough: beyond that, the spread between processes matters more.
    precision = tolerance / 5
    if not watch.cuda and not paired:
        precision = max(precision, _STORED_CPU_PRECISION)
    seconds = _PAIRED_TIMING_S if paired else _TIMING_S
    sample = alternate(timers, precision, seconds, watch.glance)
    # NVML may report the cap only after the load has ended.
    if heavy and watch.saw_power_cap():
        return _time_sustained(timers, watch.glance)
    return sample


def take_wall_times(timers: Mapping[TimedAs, Timers], tolerance: float, watch: MachineWatch) -> Sample:
    """Measure the builds' wall times, and record any disturbance of the CPU. This needs quiet cores."""
    blocks = {series: build_timers.block for series, build_timers in timers.items()}
    sample = _wall_times(blocks, tolerance, watch)
    return dataclasses.replace(sample, disturbances=watch.on_the_cpu())


def add_device_times(sample: Sample, timers: Mapping[TimedAs, Timers], watch: MachineWatch) -> Sample:
    """Return the sample with a GPU's kernel times and disturbances, and measure the time per source line.

    On a GPU, this does not need quiet cores.
    """
    on_device: dict[TimedAs, DeviceTime] = {}
    for series, build_timers in timers.items():
        if watch.cuda and series != "eager":
            on_device[series] = build_timers.on_device(sample.sustained)
    on_the_device = watch.on_the_device()
    for build_timers in timers.values():
        build_timers.by_source()
    return dataclasses.replace(
        sample,
        on_device=on_device,
        disturbances=sample.disturbances + on_the_device,
        device_disturbed=bool(on_the_device),
    )


def take_sample(timers: Mapping[TimedAs, Timers], tolerance: float, watch: MachineWatch) -> Sample:
    """Measure the builds' wall times and, on a GPU, their kernel times, and record any disturbances."""
    return add_device_times(take_wall_times(timers, tolerance, watch), timers, watch)
