"""Times of one case. The process is the sample: each tuple of times holds one entry per fresh process."""

import statistics
from dataclasses import field

from compile_gate.records.record import Record

QUANTILES = 21


def _check_times(*series: tuple[float, ...]) -> None:
    if any(value <= 0 for values in series for value in values):
        raise ValueError("times must be positive")


class Series(Record):
    """One build's times.

    `typical_us` is what is gated: the median of each declared call, averaged over the calls, so that a rare and
    slow call (a prefill among decode steps) counts. `quantiles_us` pools all single calls, from 0 to 100% in
    steps of 5%. `wall_us` is a block's wall time per call; on CUDA the others come from events.
    """

    typical_us: tuple[float, ...]
    p95_us: tuple[float, ...]
    quantiles_us: tuple[float, ...]
    mean_us: float
    wall_us: float
    stages_us: dict[str, tuple[float, ...]] = field(default_factory=dict)
    stage_runs: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        per_process = (self.typical_us, self.p95_us, *self.stages_us.values())
        _check_times(*per_process, self.quantiles_us)
        if not self.typical_us or len({len(values) for values in per_process}) != 1:
            raise ValueError("typical_us, p95_us and each stage need one time for each process")
        if len(self.quantiles_us) != QUANTILES:
            raise ValueError(f"quantiles_us needs {QUANTILES} entries")

    @property
    def latency_us(self) -> float:
        return statistics.geometric_mean(self.typical_us)

    def percentile(self, percent: int) -> float:
        return self.quantiles_us[percent // 5]


class Timing(Record):
    """`subject` is the compiled build, or the only one of an eager-only case.

    `control_us`: the time of the gate's own fixed loop beside each process, on the fastest and slowest core.
    """

    subject: Series
    eager: Series | None = None
    base: Series | None = None
    base_ratios: tuple[float, ...] = ()
    disturbances: tuple[str, ...] = ()
    control_us: tuple[tuple[float, float], ...] = ()

    def __post_init__(self) -> None:
        _check_times(self.base_ratios, *self.control_us)
        if self.eager and len(self.eager.typical_us) != self.processes:
            raise ValueError("eager and subject need the same number of processes")

    @property
    def processes(self) -> int:
        return len(self.subject.typical_us)

    @property
    def speedups(self) -> tuple[float, ...]:
        if not self.eager:
            return ()
        return tuple(slow / fast for slow, fast in zip(self.eager.typical_us, self.subject.typical_us, strict=True))
