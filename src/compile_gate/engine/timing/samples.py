"""Timing samples, each from one fresh build per series, and their summary as a `Timing`."""

import dataclasses
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from compile_gate.schema.protocol import Block, DeviceTime
from compile_gate.schema.timing import QUANTILES, Series, Timing
from compile_gate.text.quantities import significant

_MAX_KERNEL_FAMILIES = 8
TimedAs = Literal["subject", "eager", "base"]  # the series of `Timing`


def typical(calls_us: Sequence[Sequence[float]]) -> float:
    """Return the mean, over a workload's calls, of each call's median time."""
    return statistics.fmean(statistics.median(times) for times in calls_us)


@dataclass(frozen=True)
class Sample:
    """The timed blocks of one fresh build of each series: the subject, eager or the base revision.

    A block is a short run of passes of one build, and a round has one block of each series.

    `interleaved` means that both revisions were alive at once. `sustained` means that they were timed in long
    blocks, because the GPU reached its power cap.
    """

    blocks: dict[TimedAs, list[Block]] = field(default_factory=dict)
    disturbances: list[str] = field(default_factory=list)
    interleaved: bool = True
    on_device: dict[TimedAs, DeviceTime] = field(default_factory=dict)
    sustained: bool = False
    device_disturbed: bool = False

    def followed_by(self, later: "Sample") -> "Sample":
        """Return this sample merged with the blocks of a build that ran after this sample's builds had stopped."""
        with_the_subject = later if "subject" in later.blocks else self
        return dataclasses.replace(
            with_the_subject,
            blocks=self.blocks | later.blocks,
            on_device=self.on_device | later.on_device,
            disturbances=self.disturbances + later.disturbances,
            device_disturbed=self.device_disturbed or later.device_disturbed,
            interleaved="base" in with_the_subject.blocks,
        )

    def calls_us(self, series: TimedAs) -> list[list[float]]:
        """Return the times of each of the workload's calls, pooled over all blocks of a series."""
        per_call = zip(*(block.calls_us for block in self.blocks[series]), strict=True)
        return [list(itertools.chain.from_iterable(call_blocks)) for call_blocks in per_call]

    def logs(self) -> list[float]:
        """Return, for each round, the logarithm of the time, or of its ratio to the base's if that was timed too."""
        series: TimedAs = "subject"
        if series not in self.blocks:
            series = next(iter(self.blocks))
        logs = [math.log(typical(block.calls_us)) for block in self.blocks[series]]
        if "base" not in self.blocks or "subject" not in self.blocks:
            return logs
        return [log - math.log(typical(base.calls_us)) for log, base in zip(logs, self.blocks["base"], strict=True)]

    def base_ratio(self) -> float:
        """Return the subject's time divided by the base revision's."""
        if self.interleaved:
            return math.exp(statistics.median(self.logs()))
        return typical(self.calls_us("subject")) / typical(self.calls_us("base"))


def _lasting_disturbances(samples: Sequence[Sample]) -> list[str]:
    """Return the disturbances if most samples had one. A short one already shows in the spread of the times."""
    disturbed = [sample.disturbances for sample in samples if sample.disturbances]
    if 2 * len(disturbed) <= len(samples):
        return []
    return sorted(set(itertools.chain.from_iterable(disturbed)))


def of_rounds(rounds: Sequence[Sample]) -> Sample:
    """Merge the wall times of several timings of the same processes into one sample.

    Times at different GPU clock speeds cannot be pooled. So if any were taken at the power cap, only those count.
    """
    rounds = [sample for sample in rounds if sample.sustained] or rounds
    blocks = {series: [block for sample in rounds for block in sample.blocks[series]] for series in rounds[0].blocks}
    return dataclasses.replace(rounds[0], blocks=blocks, disturbances=_lasting_disturbances(rounds))


def _quantiles(times: list[float]) -> list[float]:
    """Return evenly spaced quantiles, from the minimum to the maximum."""
    inner = statistics.quantiles(times, n=QUANTILES - 1, method="inclusive")
    return [min(times), *inner, max(times)]


def _device_times(samples: Sequence[Sample], series: TimedAs) -> list[DeviceTime]:
    """Return a series' device time in each sample, or an empty list if any sample lacks it."""
    found = [sample.on_device.get(series, DeviceTime()) for sample in samples]
    if all(device_time.total_us for device_time in found):
        return found
    return []


def _heaviest_kernels(times: Sequence[DeviceTime]) -> dict[str, float]:
    """Return the mean time of the kernel families that take longest."""
    totals = sum((Counter(device_time.kernels_us) for device_time in times), Counter())
    return {name: significant(total / len(times), 3) for name, total in totals.most_common(_MAX_KERNEL_FAMILIES)}


def _stage_times(samples: Sequence[Sample], series: TimedAs) -> dict[str, tuple[float, ...]]:
    """Return each timed stage's median in each sample, leaving out the stages that took no time in some sample."""
    stages = {}
    first_block = next(block for sample in samples for block in sample.blocks[series])
    for name in first_block.stages_us:
        medians = []
        for sample in samples:
            median_us = statistics.median(block.stages_us[name] for block in sample.blocks[series])
            medians.append(significant(median_us))
        if min(medians) > 0:
            stages[name] = tuple(medians)
    return stages


def _series(samples: Sequence[Sample], series: TimedAs) -> Series | None:
    """Return the statistics of one series over all samples, or None if it was not timed."""
    samples = [sample for sample in samples if series in sample.blocks]
    if not samples:
        return None
    per_call = [sample.calls_us(series) for sample in samples]
    per_sample = [list(itertools.chain.from_iterable(calls)) for calls in per_call]
    pooled = list(itertools.chain.from_iterable(per_sample))
    blocks = [block for sample in samples for block in sample.blocks[series]]
    stages = _stage_times(samples, series)
    on_device = _device_times(samples, series)
    return Series(
        typical_us=tuple(significant(typical(calls), 5) for calls in per_call),
        p95_us=tuple(significant(_quantiles(times)[-2]) for times in per_sample),
        quantiles_us=tuple(map(significant, _quantiles(pooled))),
        mean_us=significant(statistics.fmean(pooled)),
        wall_us=significant(statistics.median(block.wall_us for block in blocks)),
        stages_us=stages,
        stage_runs={name: round(blocks[0].stage_runs[name], 3) for name in stages},
        device_us=tuple(significant(device_time.total_us, 5) for device_time in on_device),
        kernels_us=_heaviest_kernels(on_device),
    )


def summarize(samples: Sequence[Sample]) -> Timing | None:
    """Return the `Timing` of these samples, or None if the subject was not timed."""
    subject = _series(samples, "subject")
    if subject is None:
        return None
    problems = (device_time.problem for sample in samples for device_time in sample.on_device.values())
    return Timing(
        subject=subject,
        eager=_series(samples, "eager"),
        base=_series(samples, "base"),
        base_ratios=tuple(significant(sample.base_ratio(), 5) for sample in samples if "base" in sample.blocks),
        disturbances=tuple(_lasting_disturbances(samples)),
        device_disturbed=2 * sum(sample.device_disturbed for sample in samples) > len(samples),
        sustained=2 * sum(sample.sustained for sample in samples) > len(samples),
        device_problem=next(filter(None, problems), ""),
    )
