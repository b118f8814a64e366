"""Stored times, where a GPU waits for its host. Such a case's time follows the host's speed, which varies."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from compile_gate.judge.timing import statistics
from compile_gate.judge.timing.statistics import Estimate
from compile_gate.records.measurement import Facts, Measurement
from compile_gate.records.timing import Timing

# On an H100, cases that kept the device busy for up to 88% of a call followed the host's speed in full.
_DEVICE_BOUND = 0.9
# Against the control, a run of a case on one thread lies off by 1%, and the loop itself by as much between processes.
_LEAST_DRIFT = 0.02
# A training step, which waits for autograd's thread, does not follow the control. Its runs lay this far apart.
_MOST_DRIFT = 0.13
_DOUBTED_SHARE = 0.25  # of a correction, since no case follows the control exactly


def noise_of(facts: Facts) -> statistics.Noise:
    return statistics.GPU if facts.environment.cuda else statistics.CPU


def _controls(timing: Timing) -> list[float]:
    """The control's time beside each process, on the fastest core, since no other virtual machine was using that."""
    return [min(each) for each in timing.control_us] if len(timing.control_us) == timing.processes else []


@dataclass(frozen=True)
class StoredComparison:
    """This run and the baseline's, both timed on the same hardware."""

    now: Measurement
    before: Facts

    @property
    def timings(self) -> tuple[Timing, Timing]:
        assert self.now.timing and self.before.timing
        return self.now.timing, self.before.timing

    @property
    def _waits_for_host(self) -> bool:
        busy_us = self.now.profile.device_us if self.now.profile else None
        return bool(self.now.environment.cuda) and (busy_us or 0) < _DEVICE_BOUND * self.timings[0].subject.latency_us

    @property
    def host_change(self) -> float | None:
        """The log of how much longer the control takes now, if that bears on the case."""
        now, before = map(_controls, self.timings)
        same_loop = self.now.environment.python == self.before.environment.python
        if not (self._waits_for_host and same_loop and now and before):
            return None
        return math.log(geometric_mean(now) / geometric_mean(before))

    @property
    def eager_change(self) -> float | None:
        now, before = (timing.eager for timing in self.timings)
        return math.log(now.latency_us / before.latency_us) if now and before else None

    @property
    def _follows_control(self) -> bool:
        return self.host_change is not None and self.now.profile is not None and not self.now.profile.threaded

    def _drift(self, measured: Estimate, limit: float) -> float:
        """What the host may have done to the case beyond the control's change."""
        if self._follows_control:
            return _LEAST_DRIFT
        if (eager := self.eager_change) is None or abs(measured.mean) <= limit:
            return _MOST_DRIFT
        # Eager follows the host too, so the host has moved no further that way than eager has.
        moved = (eager - (self.host_change or 0)) * math.copysign(1, measured.mean)
        return min(max(moved, _LEAST_DRIFT), _MOST_DRIFT)

    def _drifting(self, now: Sequence[float], before: Sequence[float], drift: float) -> Estimate:
        return statistics.against_stored(now, before, dataclasses.replace(noise_of(self.now), drift=drift))

    def estimate(self, now: Sequence[float], before: Sequence[float], limit: float) -> Estimate:
        """The change in time, without the part that the host's speed explains."""
        measured = statistics.against_stored(now, before, noise_of(self.now))
        if not self._waits_for_host:
            return measured
        drift = self._drift(measured, limit)
        measured = self._drifting(now, before, drift)
        if (host := self.host_change) is None:
            return measured
        now, before = (
            [time / control for time, control in zip(times, _controls(timing), strict=True)]
            for times, timing in zip((now, before), self.timings, strict=True)
        )
        corrected = self._drifting(now, before, max(drift, _DOUBTED_SHARE * abs(host)))
        if self._follows_control and measured.mean <= limit < corrected.mean - corrected.error():
            # A faster host may hide a slowdown. That raises a suspicion, which only times as measured can confirm.
            return dataclasses.replace(corrected, fresh_mean=measured.fresh_mean)
        if abs(measured.mean) <= limit:
            return measured
        # Short of that, the host can explain a change away, but not turn it into its opposite.
        return corrected if corrected.mean * measured.mean > 0 else dataclasses.replace(corrected, mean=0.0)
