"""Measures the CPU's speed by timing a fixed loop between a case's timing blocks.

The loop runs in the gate's own process, where user code cannot affect it. If it is slower than it was for the
baseline, the machine is slower, and that explains some of a rise in wall time.

A virtual core runs at half speed while another virtual machine uses the same physical core. That can last for seconds,
and no counter shows it. The speed of a whole shared machine also drifts from minute to minute, and so does the time of
a GPU case that waits for the host.
"""

import os
import statistics
import time
from collections import defaultdict

from compile_gate.text.quantities import significant

_MAX_CORES, _REPEATS = 4, 3


def _loop_us() -> float:
    """Run the fixed loop, and return its time in microseconds.

    Do not change the loop: baselines store its times.
    """
    began, total = time.perf_counter_ns(), 0
    for number in range(3000):
        total += number * number % 7
    return (time.perf_counter_ns() - began) / 1e3


class Control:
    """Collects the fixed loop's times on a few cores during one sample."""

    def __init__(self) -> None:
        self._times: dict[int, list[float]] = defaultdict(list)

    def glance(self) -> None:
        """Time the loop on each of the first few cores, if the platform can pin a thread to a core."""
        if not hasattr(os, "sched_setaffinity"):
            return
        allowed = os.sched_getaffinity(0)
        try:
            for core in sorted(allowed)[:_MAX_CORES]:
                os.sched_setaffinity(0, {core})  # pins only this thread
                self._times[core].append(min(_loop_us() for _ in range(_REPEATS)))
        finally:
            os.sched_setaffinity(0, allowed)

    def conclude(self) -> tuple[float, float] | None:
        """Return the loop's median time on the fastest and on the slowest core, or None if it was never timed."""
        medians = [significant(statistics.median(times)) for times in self._times.values()]
        return (min(medians), max(medians)) if medians else None
