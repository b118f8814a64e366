"""Estimates a change in time, and tests whether it is significant.

The statistics work on logarithms of times, and each process is one sample.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compile_gate.checks.shared import waivers
from compile_gate.schema.measurement import BaselineData

RUN_FALSE_ALARMS = 0.01
LOOKS = 3  # the significance test runs after 1, 2 and 3 times the rule's number of processes
_LARGEST_LOG = 50  # keeps an exponential finite
_NINE_IN_TEN = 1.28  # the normal distribution's 90% quantile


@dataclass(frozen=True)
class Noise:
    """The timing noise that is assumed for a kind of device, where the samples cannot show it.

    `least` is a lower bound on the spread between processes. `assumed` is the spread to use if there is only one
    process. `drift` is the standard error between runs. All processes of a run are timed within seconds, so their
    spread does not show it. Wall time drifts too far for that, and has a `drift_allowance` instead.
    """

    least: float
    assumed: float
    drift: float = 0.0


# On an H100, processes spread by 0.2% (compute-bound) to 2.3% (launch-bound). On a shared CPU, the ratio of two
# processes timed in alternation spreads by 1 to 2.4%, and one process against a later one by 14% and more.
GPU = Noise(least=0.002, assumed=0.023)
CPU = Noise(least=0.01, assumed=0.024)
# The summed durations of a case's kernels.
KERNELS = Noise(least=0.002, assumed=0.005, drift=waivers.DEVICE_DRIFT.bound)


def noise_of(data: BaselineData) -> Noise:
    """Return the noise in wall time that is assumed for the case's device."""
    return GPU if data.environment.cuda else CPU


def drift_allowance(data: BaselineData) -> float:
    """Return the log of the factor by which unchanged code's wall time may differ between two runs on this device."""
    waiver = waivers.GPU_DRIFT if data.environment.cuda else waivers.CPU_DRIFT
    return math.log(waiver.bound)


def quantile(probability: float, degrees: float) -> float:
    """Return a quantile of Student's t distribution with these degrees of freedom."""
    from scipy.special import stdtrit  # imported late: it takes a third of a second, and `report` never needs it

    return float(stdtrit(degrees, probability))


@dataclass(frozen=True)
class Estimate:
    """A change in log time: the mean over `processes`, minus a baseline's mean over `others` processes.

    `others` is infinite for a budget or a paired ratio. `fresh_mean` leaves out the first process. `spread` is the
    standard deviation between processes, and `degrees` its degrees of freedom.
    """

    mean: float
    fresh_mean: float | None
    spread: float
    degrees: float
    processes: int
    others: float = math.inf
    drift: float = 0.0

    def error(self, processes: int | None = None) -> float:
        """Return the standard error of the mean, drift included, for these `processes` or else for those timed."""
        share = 1 / (processes or self.processes) + 1 / self.others
        return math.hypot(self.spread * math.sqrt(share), self.drift)

    def _degrees(self, processes: int | None = None) -> float:
        """Return Satterthwaite's degrees of freedom. A drift that is not estimated from the spread counts as known."""
        degrees = max(1.0, self.degrees + (processes or self.processes) - self.processes)
        if self.drift <= self.spread / 2:
            return degrees
        sampled = self.error(processes) ** 2 - self.drift**2
        return min(1e6, degrees * (self.error(processes) ** 2 / sampled) ** 2)

    def interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval, as relative changes."""
        errors = quantile(0.975, self._degrees()) if self.degrees else 1.96
        margin = errors * self.error()
        return math.expm1(self.mean - margin), math.expm1(min(self.mean + margin, _LARGEST_LOG))

    def needed(self, limit: float, alpha: float, processes: int | None = None) -> float:
        """Return the smallest mean that fails: above zero at the level `alpha`, and above `limit` at the 5% level."""
        error, degrees = self.error(processes), self._degrees(processes)
        return max(quantile(1 - alpha, degrees) * error, limit + quantile(0.95, degrees) * error)

    def proves(self, limit: float, alpha: float) -> bool:
        """Whether the slowdown is proven to be beyond the limit."""
        # More processes are timed because the first looked slow, so it is biased. The rest must show the slowdown too.
        if self.fresh_mean is None or self.fresh_mean <= limit:
            return False
        return self.mean > self.needed(limit, alpha)

    def exceeds_noisy_time_bound(self, limit: float) -> bool:
        """Whether the slowdown is more than noise and the machine are ever allowed to explain."""
        least = self.mean if self.fresh_mean is None else min(self.mean, self.fresh_mean)
        return least > limit + math.log(waivers.NOISY_TIME.bound)

    def detectable(self, limit: float, alpha: float, most: int) -> float:
        """Return the smallest slowdown that nine runs in ten would see in one process, and prove with `most`."""
        suspected = limit + _NINE_IN_TEN * self.error(1)
        proven = self.needed(limit, alpha, most) + _NINE_IN_TEN * self.error(most)
        return math.expm1(min(max(suspected, proven), _LARGEST_LOG))

    def detectable_without_proof(self, limit: float) -> float:
        """Return the smallest slowdown that nine runs in ten would find to be past all doubt."""
        slowdown = limit + math.log(waivers.NOISY_TIME.bound) + _NINE_IN_TEN * self.error(1)
        return math.expm1(min(slowdown, _LARGEST_LOG))


def _logs(values: Sequence[float]) -> list[float]:
    return [math.log(value) for value in values]


def _estimate(now: list[float], reference: float, noise: Noise, before: Sequence[float] = ()) -> Estimate:
    """Return the estimate of the log times `now` minus `reference`, with the spread pooled over `now` and `before`."""
    groups = [group for group in (now, before) if group]
    degrees = sum(len(group) - 1 for group in groups)
    squares = sum(statistics.pvariance(group) * len(group) for group in groups)
    spread = noise.assumed
    if degrees:
        spread = max(math.sqrt(squares / degrees), noise.least)
    fresh_mean = None
    if len(now) > 1:
        fresh_mean = statistics.fmean(now[1:]) - reference
    estimate = Estimate(statistics.fmean(now) - reference, fresh_mean, spread, degrees, processes=len(now))
    if not before:
        return estimate
    return replace(estimate, others=len(before), drift=max(noise.drift, spread / 2))


def against_stored(now: Sequence[float], before: Sequence[float], noise: Noise) -> Estimate:
    """Estimate the change from the times of an earlier run, allowing for drift between runs."""
    return _estimate(_logs(now), statistics.fmean(_logs(before)), noise, _logs(before))


def against_value(now: Sequence[float], value: float, noise: Noise) -> Estimate:
    """Estimate the change from a fixed value, for a budget or for ratios of processes timed side by side.

    Neither involves another run, so there is no drift.
    """
    return _estimate(_logs(now), math.log(max(value, 1e-9)), noise)
