"""Timing live workers in alternating blocks, and summing up what each process gave."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from compile_gate.records.protocol import Block
from compile_gate.records.quantities import significant
from compile_gate.records.timing import QUANTILES, Series, Timing

# Long compared with the timer's resolution and a switch of process, and short compared with the changes in the speed
# of a shared machine.
BLOCK_S = 0.015
_MIN_ROUNDS, _FEWEST_ROUNDS = 8, 3
_WARM_UP_S, _STEADY = 0.5, 0.02
Timer = Callable[[float], Block]
TimedAs = Literal["subject", "eager", "base"]  # the series of `Timing`


def _typical(calls_us: Sequence[Sequence[float]]) -> float:
    return statistics.fmean(statistics.median(times) for times in calls_us)


@dataclass(frozen=True)
class Sample:
    """The blocks of one fresh build of each series. `interleaved`: the builds were alive at the same time."""

    blocks: dict[TimedAs, list[Block]] = field(default_factory=dict)
    disturbances: list[str] = field(default_factory=list)
    interleaved: bool = True
    control_us: tuple[float, float] | None = None

    def followed_by(self, later: "Sample") -> "Sample":
        """This sample with the blocks of a build that ran after its own had ended."""
        control_us = (later if "subject" in later.blocks else self).control_us
        return Sample(self.blocks | later.blocks, self.disturbances + later.disturbances, False, control_us)

    def calls_us(self, series: TimedAs) -> list[list[float]]:
        per_call = zip(*(block.calls_us for block in self.blocks[series]), strict=True)
        return [[time_us for times in each for time_us in times] for each in per_call]

    def logs(self) -> list[float]:
        """Round by round, the log of the figure that will be judged: the ratio to the base, or the time itself."""
        logs = [
            math.log(_typical(block.calls_us))
            for block in self.blocks["subject" if "subject" in self.blocks else next(iter(self.blocks))]
        ]
        if "base" not in self.blocks or "subject" not in self.blocks:
            return logs
        return [log - math.log(_typical(base.calls_us)) for log, base in zip(logs, self.blocks["base"], strict=True)]

    def base_ratio(self) -> float:
        if self.interleaved:
            return math.exp(statistics.median(self.logs()))
        return _typical(self.calls_us("subject")) / _typical(self.calls_us("base"))


def _error_of_median(values: Sequence[float]) -> float:
    middle = statistics.median(values)
    deviation = statistics.median(abs(value - middle) for value in values)
    return 1.4826 * 1.2533 * deviation / math.sqrt(len(values))


def _warm_up(timer: Timer, clock: Callable[[], float]) -> None:
    """Until a block is no faster than the one before. The first also finds how many passes fill a block."""
    deadline, last = clock() + _WARM_UP_S, _typical(timer(BLOCK_S).calls_us)
    while clock() < deadline:
        before, last = last, _typical(timer(BLOCK_S).calls_us)
        if last > before * (1 - _STEADY):
            return


def alternate(
    timers: Mapping[TimedAs, Timer],
    precision: float,
    seconds: float,
    between: Callable[[], None] = lambda: None,
    clock: Callable[[], float] = time.monotonic,
) -> Sample:
    """Time the builds in the order ABBA until the figure is known to `precision`, or `seconds` are spent."""
    for timer in timers.values():
        _warm_up(timer, clock)
    sample, order = Sample({series: [] for series in timers}), list(timers)
    deadline, rounds = clock() + seconds, 0
    while rounds < _FEWEST_ROUNDS or clock() < deadline:
        for series in order:
            # No verdict rests on eager's time alone, so the first rounds are enough for it.
            if series != "eager" or rounds < _MIN_ROUNDS or len(order) == 1:
                sample.blocks[series].append(timers[series](BLOCK_S))
        between()
        order.reverse()
        rounds += 1
        if rounds >= _MIN_ROUNDS and rounds % 2 == 0 and _error_of_median(sample.logs()) < precision:
            break
    return sample


def _quantiles(times: list[float]) -> list[float]:
    inner = statistics.quantiles(times, n=QUANTILES - 1, method="inclusive")
    return [min(times), *inner, max(times)]


def _series(samples: Sequence[Sample], series: TimedAs) -> Series | None:
    samples = [sample for sample in samples if series in sample.blocks]
    if not samples:
        return None
    per_call = [sample.calls_us(series) for sample in samples]
    singles = [[time_us for times in calls for time_us in times] for calls in per_call]
    pooled = [time_us for times in singles for time_us in times]
    blocks = [block for sample in samples for block in sample.blocks[series]]
    stages = {
        name: tuple(
            significant(statistics.median(b.stages_us[name] for b in sample.blocks[series])) for sample in samples
        )
        for name in blocks[0].stages_us
    }
    stages = {name: times for name, times in stages.items() if min(times) > 0}
    return Series(
        typical_us=tuple(significant(_typical(calls), 5) for calls in per_call),
        p95_us=tuple(significant(_quantiles(times)[-2]) for times in singles),
        quantiles_us=tuple(map(significant, _quantiles(pooled))),
        mean_us=significant(statistics.fmean(pooled)),
        wall_us=significant(statistics.median(block.wall_us for block in blocks)),
        stages_us=stages,
        stage_runs={name: round(blocks[0].stage_runs[name], 3) for name in stages},
    )


def summarize(samples: Sequence[Sample]) -> Timing | None:
    if (subject := _series(samples, "subject")) is None:
        return None
    disturbed = [sample.disturbances for sample in samples if sample.disturbances]
    return Timing(
        subject=subject,
        eager=_series(samples, "eager"),
        base=_series(samples, "base"),
        base_ratios=tuple(significant(sample.base_ratio(), 5) for sample in samples if "base" in sample.blocks),
        control_us=tuple(sample.control_us for sample in samples if sample.control_us),
        # A short disturbance already shows in the spread between processes, so only one that lasts is reported.
        disturbances=tuple(sorted({why for each in disturbed for why in each}))
        if 2 * len(disturbed) > len(samples)
        else (),
    )
