"""Stored times, where a GPU waits for its host. Such a case is as fast as the host is that day."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from compile_gate.judge import statistics
from compile_gate.judge.statistics import Estimate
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
    """On its fastest core, which no other guest was slowing."""
    return [min(each) for each in timing.control_us] if len(timing.control_us) == timing.processes else []


@dataclass(frozen=True)
class Runs:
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

    def _drift(self, measured: Estimate, limit: float) -> float:
        """What the host may have done to the case beyond the control's change."""
        host, eager, profile = self.host_change, self.eager_change, self.now.profile
        if host is not None and profile and not profile.threaded:
            return _LEAST_DRIFT
        if eager is None or abs(measured.mean) <= limit:
            return _MOST_DRIFT
        # Eager follows the host too, so the host has moved no further that way than eager has.
        moved = (eager - (host or 0)) * math.copysign(1, measured.mean)
        return min(max(moved, _LEAST_DRIFT), _MOST_DRIFT)

    def estimate(self, now: Sequence[float], before: Sequence[float], limit: float) -> Estimate:
        """The change that is the code's. One that is within `limit` as measured is not corrected."""
        noise = noise_of(self.now)
        measured = statistics.against_stored(now, before, noise)
        if not self._waits_for_host:
            return measured
        drift = self._drift(measured, limit)
        if (host := self.host_change) is not None and abs(measured.mean) > limit:
            drift = max(drift, _DOUBTED_SHARE * abs(host))
            now, before = (
                [time / control for time, control in zip(times, _controls(timing), strict=True)]
                for times, timing in zip((now, before), self.timings, strict=True)
            )
        found = statistics.against_stored(now, before, dataclasses.replace(noise, drift=drift))
        # The host can explain a change away, but not turn it into its opposite.
        return found if found.mean * measured.mean > 0 else dataclasses.replace(found, mean=0.0)
