"""Decides for `latency` and `speedup` when a time fails, when to time more processes, and when to give up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compile_gate.checks.shared import autotuning, waivers
from compile_gate.checks.shared.context import CheckContext, MoreProcesses, Outcomes
from compile_gate.checks.timing import statistics
from compile_gate.checks.timing.statistics import Estimate
from compile_gate.checks.timing.stored import StoredTimes, noise_of
from compile_gate.schema.measurement import differences
from compile_gate.schema.results import Basis, Status
from compile_gate.schema.timing import Timing
from compile_gate.text.wording import plural

_SLOWER_MACHINE = "The machine is slower than for the baseline"


@dataclass(frozen=True)
class TimeChange:
    """The change in one time against the baseline, the base revision or a budget.

    `limit` is the logarithm of the allowed ratio. `doubts` lists causes other than the code, which make a slowdown
    inconclusive.
    """

    basis: Basis
    estimate: Estimate
    limit: float
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True)
class TimedCase:
    """The times of one case, with the context that decides what they prove."""

    context: CheckContext
    timing: Timing

    @property
    def noise(self) -> statistics.Noise:
        return noise_of(self.context.now)

    @property
    def _most(self) -> int:
        """Return the largest number of processes that may be timed."""
        return statistics.LOOKS * self.context.rules.latency.processes

    @property
    def alpha(self) -> float:
        """Return one test's significance level: the run's false alarm rate, split over cases, figures and looks."""
        rules, subject = self.context.rules, self.timing.subject
        budgets = (rules.latency.max, rules.latency.max_p95, rules.speedup.min, *rules.latency.max_stage.values())
        figures = 2 + bool(subject.device_us) + len(subject.stages_us) + sum(budget is not None for budget in budgets)
        return statistics.RUN_FALSE_ALARMS / (self.context.cases * figures * statistics.LOOKS)

    @property
    def other_hardware(self) -> list[str]:
        """Return how the hardware differs from the baseline's, which is empty if it is the same."""
        before, now = self.context.before, self.context.now
        return differences(before.environment.hardware(), now.environment.hardware()) if before else []

    @property
    def stored(self) -> StoredTimes | None:
        """Return the comparison with the baseline's wall times, or None if it has none from this hardware."""
        before = self.context.before
        return StoredTimes(self.context.now, before) if before and before.timing and not self.other_hardware else None

    def limit(self, before_us: float) -> float:
        """Return the logarithm of the largest allowed ratio to `before_us`, from the rule's tolerance and floor."""
        rule = self.context.rules.latency
        return math.log1p(max(rule.tolerance, rule.floor / before_us))

    def _slow_core(self, estimate: Estimate, limit: float) -> tuple[str, ...]:
        """Return a reason for doubt if a slower CPU core can explain the slowdown, and eager, if timed, slowed too.

        This assumes the worst case: the baseline ran on its fastest core, and this run on its slowest.
        """
        if not self.stored or ((eager := self.stored.eager_change) is not None and eager < estimate.mean / 2):
            return ()
        most = self.stored.cpu_change(max, min)
        reason = f"{_SLOWER_MACHINE}: a fixed loop takes up to {math.expm1(most):.0%} longer."
        return (reason,) if limit < estimate.mean <= limit + most else ()

    def _disturbances(self, estimate: Estimate, limit: float) -> tuple[str, ...]:
        """Return this run's disturbances, if they can explain the slowdown.

        A disturbance slows eager too. So if eager was timed, it cannot explain a slowdown far beyond eager's.
        """
        eager = self.stored.eager_change if self.stored else None
        if eager is not None and estimate.mean > limit + max(eager, 0) + math.log(waivers.DISTURBANCE.bound):
            return ()
        return self.timing.disturbances

    def against_stored(
        self, estimate: Estimate, limit: float, before_us: float, *, on_device: bool = False
    ) -> TimeChange:
        """Return the change in a stored time that was `before_us`, with every reason to doubt it."""
        assert self.context.before
        doubts = self._disturbances(estimate, limit) if self.timing.device_disturbed or not on_device else ()
        doubts += self._slow_core(estimate, limit)
        if autotuning.tuning_explains(self.context.now, self.context.before, estimate.mean, limit, before_us):
            doubts += ("The graph is the same, and the autotuner's choice of kernels or block sizes can explain it.",)
        return TimeChange(
            "stored", replace(estimate, excused=self.stored.slower_cpu if self.stored else 0), limit, doubts
        )

    def against_budget(self, times: Sequence[float], budget: float) -> TimeChange:
        """Return how the times compare with a budget, which has no tolerance."""
        return TimeChange("budget", statistics.against_value(times, budget, self.noise), 0.0, self.timing.disturbances)

    def status(self, change: TimeChange) -> Status:
        """Return whether the change is worse, better, unchanged or inconclusive."""
        estimate = change.estimate
        if estimate.is_past_all_doubt(change.limit):  # even so, wait for a second process if one can be timed
            return "worse" if estimate.processes > 1 or self.context.final else "inconclusive"
        answer = estimate.answer(change.limit, self.alpha)
        if answer == "beyond" and not change.doubts:
            return "worse"
        # Against a stored baseline, a reading within its own standard error is no reason for doubt.
        within_error = estimate.mean <= min(estimate.error(), math.log(waivers.WITHIN_ERROR.bound))
        if answer != "within" and not (change.basis == "stored" and within_error):
            return "inconclusive"
        is_better = change.basis != "budget" and -estimate.mean > max(change.limit, 3 * estimate.error())
        return "better" if is_better else "unchanged"

    def detectable(self, change: TimeChange) -> float:
        """Return the smallest relative slowdown that this comparison would reliably catch."""
        return change.estimate.detectable(change.limit, self.alpha, self._most)

    def _more_could_settle(self, change: TimeChange) -> bool:
        """Whether timing more processes could decide an inconclusive change."""
        estimate = change.estimate
        if estimate.is_past_all_doubt(change.limit):
            return True
        if change.doubts:  # a disturbance may end, so try one more round of processes
            return bool(self.timing.disturbances) and estimate.processes < self.context.rules.latency.processes
        out_of_reach = estimate.mean + estimate.error() < estimate.needed(change.limit, self.alpha, self._most)
        return estimate.processes < self._most and not (out_of_reach and estimate.drift > estimate.spread / 2)

    def undecided(self, check: str, subject: str, claim: str, change: TimeChange) -> Outcomes:
        """Ask for more processes if they could help, and report the inconclusive change unless the rule says not to."""
        rule, processes = self.context.rules.latency, change.estimate.processes
        if not self.context.final and self._more_could_settle(change):
            yield MoreProcesses(
                processes=(processes // rule.processes + 1) * rule.processes, paired=change.basis == "paired"
            )
        if rule.inconclusive == "off":
            return
        advice = "Raise `processes` or `time_budget` in the `latency` rule, or use a quieter runner."
        excused = math.expm1(change.estimate.excused)
        slower = (f"{_SLOWER_MACHINE} by {excused:.0%}, and the rest is within the noise.",) if excused else ()
        yield self.context.finding(
            check,
            "inconclusive",
            f"Inconclusive after {plural(processes, 'process')}: {claim}",
            subject=subject,
            severity="warn" if self.context.rules.of(check).severity == "warn" else rule.inconclusive,
            details=change.doubts or slower,
            fix="Pass `--base REF`, so that a paired run settles it." if change.basis == "stored" else advice,
        )
