"""Compares times with a stored baseline's.

How far two runs of the same code differ depends on whether the CPU or the GPU limits the case. The control is the
gate's own fixed loop, which is timed beside each process to measure the CPU's speed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from compile_gate.checks.shared import autotuning, waivers
from compile_gate.checks.timing import statistics
from compile_gate.checks.timing.statistics import Estimate
from compile_gate.schema.measurement import BaselineData, Measurement
from compile_gate.schema.timing import Timing

# On an H100, cases that left the device idle for 12% of a call or more followed the host's speed in full.
_HOST_BOUND = 0.1
_OVERLAPPING = -0.02  # an idle share below this means that kernels ran side by side: their times sum to over a call
_STEADY_DRIFT, _UNSTEADY_DRIFT = waivers.STEADY_GPU_DRIFT.bound, waivers.UNSTEADY_GPU_DRIFT.bound
Core = Callable[[tuple[float, float]], float]  # `min` picks the fastest core, and `max` the slowest


def noise_of(facts: BaselineData) -> statistics.Noise:
    """Return the timing noise that is assumed for the case's device."""
    return statistics.GPU if facts.environment.cuda else statistics.CPU


def _machine_change(now_us: float, before_us: float) -> float:
    """Return the log of how much longer the control takes, clamped to what a slower or faster machine may explain."""
    most = math.log(waivers.SLOWER_MACHINE.bound)
    return min(max(math.log(now_us / before_us), -most), most)


@dataclass(frozen=True)
class StoredTimes:
    """The times of this run and of the baseline, for comparing on the same hardware."""

    now: Measurement
    before: BaselineData

    @property
    def timings(self) -> tuple[Timing, Timing]:
        """Return this run's timing, and then the baseline's."""
        assert self.now.timing and self.before.timing
        return self.now.timing, self.before.timing

    @property
    def _idle(self) -> float:
        """Return the share of a call for which the GPU waits for its host; 0 at the power cap, or without a GPU."""
        now, profiled_us = self.timings[0], self.now.profile.device_us if self.now.profile else None
        busy_us = now.subject.busy_us or profiled_us or 0
        return 1 - busy_us / now.subject.latency_us if self.now.environment.cuda and not now.sustained else 0.0

    @property
    def host_change(self) -> float | None:
        """Return the log of how much longer the control takes now, or None if the case's time does not follow it.

        A case follows the control if its GPU waits for a single host thread, and Python's version is the same.
        """
        same_loop = self.now.environment.python == self.before.environment.python
        on_one_thread = self.now.profile and not self.now.profile.threaded
        now, before = (timing.host_us for timing in self.timings)
        if self._idle > _HOST_BOUND and on_one_thread and same_loop and now and before:
            return _machine_change(geometric_mean(now), geometric_mean(before))
        return None

    @property
    def eager_change(self) -> float | None:
        """Return the log of how much longer eager takes now, or None unless both runs timed it."""
        now, before = (timing.eager for timing in self.timings)
        return math.log(now.latency_us / before.latency_us) if now and before else None

    def cpu_change(self, core_now: Core, core_before: Core) -> float:
        """Return the log of the control's time on `core_now` over the baseline's on `core_before`; 0 on a GPU."""
        now, before = (timing.control_us for timing in self.timings)
        if self.now.environment.cuda or not (now and before):
            return 0.0
        return _machine_change(geometric_mean(map(core_now, now)), geometric_mean(map(core_before, before)))

    @property
    def slower_cpu(self) -> float:
        """Return the log of how much the whole machine and eager have both slowed; 0 if that is within normal drift."""
        eager = math.inf if self.eager_change is None else self.eager_change
        change = min(max(self.cpu_change(min, min), self.cpu_change(max, max)), eager)
        return change if change > statistics.CPU.drift else 0.0

    def drift(self, *, of_a_ratio: bool = False) -> float:
        """Return the standard error between runs of a wall time.

        With `of_a_ratio`, return that of the ratio of two builds' times, which a slower host affects alike.
        """
        now, before = self.timings
        if now.sustained != before.sustained:
            return _UNSTEADY_DRIFT
        if self._idle > _HOST_BOUND and not of_a_ratio:
            # No case follows the control exactly, so a quarter of the correction counts as uncertainty.
            return _UNSTEADY_DRIFT if self.host_change is None else max(_STEADY_DRIFT, abs(self.host_change) / 4)
        # A slower host can explain as much as a busy GPU is idle, but kernels that overlap hide how much that is.
        follows_idle = not (now.sustained or of_a_ratio) and self._idle > _OVERLAPPING
        return max(noise_of(self.now).drift, self._idle / 2 if follows_idle else _STEADY_DRIFT)

    def estimate(self, now: Sequence[float], before: Sequence[float], limit: float) -> Estimate:
        """Estimate the change in a wall time, allowing for the host's speed.

        The correction applies only to a change that is beyond `limit` as measured, and never reverses its direction. So
        the correction alone never fails a case.
        """
        noise = replace(noise_of(self.now), drift=self.drift())
        measured = statistics.against_stored(now, before, noise)
        if abs(measured.mean) <= limit or self._idle <= _HOST_BOUND or measured.is_past_all_doubt(limit):
            return measured
        if (
            self.host_change is None
            and abs(measured.mean) < noise.drift
            and autotuning.same_work(self.now, self.before)
        ):
            return measured
        if self.host_change is None:  # eager depends on the host's speed too, so its change bounds the host's
            moved = noise.drift if self.eager_change is None else self.eager_change * math.copysign(1, measured.mean)
            drift = min(max(moved, _STEADY_DRIFT), noise.drift)
            return statistics.against_stored(now, before, replace(noise, drift=drift))
        # Each process is corrected by its own control, and what lies beyond the waiver's bound is then put back.
        controls_now, controls_before = (timing.host_us for timing in self.timings)
        beyond_the_bound = geometric_mean(controls_now) / geometric_mean(controls_before) / math.exp(self.host_change)
        now = [beyond_the_bound * time / control for time, control in zip(now, controls_now, strict=True)]
        before = [time / control for time, control in zip(before, controls_before, strict=True)]
        corrected = statistics.against_stored(now, before, noise)
        return corrected if corrected.mean * measured.mean > 0 else replace(corrected, mean=0.0)
