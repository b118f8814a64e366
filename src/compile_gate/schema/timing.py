"""The times of one case. Each fresh process is one sample, so a tuple of times holds one entry per process."""

import statistics
from dataclasses import field

from compile_gate.schema.record import Record

QUANTILES = 21
WALL_TIME, DEVICE_TIME = "latency", "device time"  # the names of their figures


def _check_times(*series: tuple[float, ...]) -> None:
    for times in series:
        if any(time <= 0 for time in times):
            raise ValueError("times must be positive")


class Series(Record):
    """The times of one build.

    `typical_us` is what is gated: the median of each declared call, averaged over the calls, so that a rare and slow
    call (a prefill among decode steps) counts. `quantiles_us` pools all single calls, from 0 to 100% in steps of 5%.
    `wall_us` is a block's wall time per call. On CUDA, the other times come from CUDA events.

    `device_us` is how long the GPU's kernels ran in a call, whatever the host did between them. `kernels_us` is the
    part of that time that each of the heaviest kernel families took.
    """

    typical_us: tuple[float, ...]
    p95_us: tuple[float, ...]
    quantiles_us: tuple[float, ...]
    mean_us: float
    wall_us: float
    stages_us: dict[str, tuple[float, ...]] = field(default_factory=dict)
    stage_runs: dict[str, float] = field(default_factory=dict)
    device_us: tuple[float, ...] = ()
    kernels_us: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        per_process = [self.typical_us, self.p95_us, *self.stages_us.values()]
        if self.device_us:
            per_process.append(self.device_us)
        _check_times(*per_process, self.quantiles_us)
        if not self.typical_us or len({len(values) for values in per_process}) != 1:
            raise ValueError("typical_us, p95_us, device_us and each stage need one time for each process")
        if len(self.quantiles_us) != QUANTILES:
            raise ValueError(f"quantiles_us needs {QUANTILES} entries")

    @property
    def latency_us(self) -> float:
        """The geometric mean of the typical time over all processes."""
        return statistics.geometric_mean(self.typical_us)

    @property
    def busy_us(self) -> float | None:
        """The geometric mean of a call's device time over all processes, or None if it was not measured."""
        if not self.device_us:
            return None
        return statistics.geometric_mean(self.device_us)

    def percentile(self, percent: int) -> float:
        return self.quantiles_us[percent // 5]


class Timing(Record):
    """The times of all builds of one case.

    `subject` is the compiled build, or the only build of an eager-only case.
    """

    subject: Series
    eager: Series | None = None
    base: Series | None = None
    base_ratios: tuple[float, ...] = ()
    disturbances: tuple[str, ...] = ()
    control_us: tuple[tuple[float, float], ...] = ()  # only in older files: the times of a fixed loop, not used
    sustained: bool = False  # the calls drive the GPU to its power cap, so they were timed in long blocks
    device_disturbed: bool = False  # one of the disturbances was on the GPU itself
    device_problem: str = ""  # why a case on a GPU has no device time

    def __post_init__(self) -> None:
        _check_times(self.base_ratios, *self.control_us)
        if self.eager and len(self.eager.typical_us) != self.processes:
            raise ValueError("eager and subject need the same number of processes")

    @property
    def processes(self) -> int:
        return len(self.subject.typical_us)

    @property
    def speedups(self) -> tuple[float, ...]:
        """Eager's time divided by the subject's, for each process."""
        if not self.eager:
            return ()
        return tuple(
            eager_us / subject_us
            for eager_us, subject_us in zip(self.eager.typical_us, self.subject.typical_us, strict=True)
        )
