"""What `latency` and `speedup` share: when a time fails, when to ask for more processes, and when to give up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compile_gate.judge import programs, waivers
from compile_gate.judge.evidence import Evidence, More, Outcomes
from compile_gate.judge.timing import statistics
from compile_gate.judge.timing.statistics import Estimate
from compile_gate.judge.timing.stored import StoredTimes, noise_of
from compile_gate.records.measurement import differences
from compile_gate.records.results import Basis, Status
from compile_gate.records.timing import Timing
from compile_gate.records.wording import plural

_SLOWER_MACHINE = "The machine is slower than for the baseline"


@dataclass(frozen=True)
class Change:
    """One time against one basis. Its `doubts` blame something other than the code, and make it inconclusive."""

    basis: Basis
    estimate: Estimate
    limit: float
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True)
class TimedCase:
    """The times of one case, with all that decides what they prove."""

    evidence: Evidence
    timing: Timing

    @property
    def noise(self) -> statistics.Noise:
        return noise_of(self.evidence.now)

    @property
    def _most(self) -> int:
        return statistics.LOOKS * self.evidence.rules.latency.processes

    @property
    def alpha(self) -> float:
        """The run's allowance of false alarms, shared out over its cases, their timed figures and the looks."""
        rules, subject = self.evidence.rules, self.timing.subject
        budgets = (rules.latency.max, rules.latency.max_p95, rules.speedup.min, *rules.latency.max_stage.values())
        figures = 2 + bool(subject.device_us) + len(subject.stages_us) + sum(each is not None for each in budgets)
        return statistics.RUN_FALSE_ALARMS / (self.evidence.cases * figures * statistics.LOOKS)

    @property
    def other_hardware(self) -> list[str]:
        before, now = self.evidence.before, self.evidence.now
        return differences(before.environment.hardware(), now.environment.hardware()) if before else []

    @property
    def stored(self) -> StoredTimes | None:
        """If the baseline's wall times can be compared with these."""
        before = self.evidence.before
        return StoredTimes(self.evidence.now, before) if before and before.timing and not self.other_hardware else None

    def limit(self, before_us: float) -> float:
        rule = self.evidence.rules.latency
        return math.log1p(max(rule.tolerance, rule.floor / before_us))

    def _slow_core(self, estimate: Estimate, limit: float) -> tuple[str, ...]:
        """Says so if a move from the baseline's fastest core to today's slowest explains it, and eager slowed too."""
        if not self.stored or ((eager := self.stored.eager_change) is not None and eager < estimate.mean / 2):
            return ()
        most = self.stored.cpu_change(max, min)
        reason = f"{_SLOWER_MACHINE}: a fixed loop takes up to {math.expm1(most):.0%} longer."
        return (reason,) if limit < estimate.mean <= limit + most else ()

    def _disturbances(self, estimate: Estimate, limit: float) -> tuple[str, ...]:
        """Those of this run, if they can explain the slowdown. They slow eager too, where that can be seen."""
        eager = self.stored.eager_change if self.stored else None
        if eager is not None and estimate.mean > limit + max(eager, 0) + math.log(waivers.DISTURBANCE.bound):
            return ()
        return self.timing.disturbances

    def against_stored(self, estimate: Estimate, limit: float, before_us: float, *, on_device: bool = False) -> Change:
        """The change in a time that was `before_us`, with all that casts doubt on it."""
        assert self.evidence.before
        doubts = self._disturbances(estimate, limit) if self.timing.device_disturbed or not on_device else ()
        doubts += self._slow_core(estimate, limit)
        if programs.tuning_explains(self.evidence.now, self.evidence.before, estimate.mean, limit, before_us):
            doubts += ("The graph is the same, and the autotuner's choice of kernels or block sizes can explain it.",)
        return Change("stored", replace(estimate, excused=self.stored.slower_cpu if self.stored else 0), limit, doubts)

    def against_budget(self, times: Sequence[float], budget: float) -> Change:
        return Change("budget", statistics.against_value(times, budget, self.noise), 0.0, self.timing.disturbances)

    def status(self, change: Change) -> Status:
        estimate = change.estimate
        if estimate.is_past_all_doubt(change.limit):  # still, a second process must agree if one can be timed
            return "worse" if estimate.processes > 1 or self.evidence.final else "inconclusive"
        answer = estimate.answer(change.limit, self.alpha)
        if answer == "beyond" and not change.doubts:
            return "worse"
        # Against a stored baseline, a reading within its own standard error is no reason for doubt.
        within_error = estimate.mean <= min(estimate.error(), math.log(waivers.WITHIN_ERROR.bound))
        if answer != "within" and not (change.basis == "stored" and within_error):
            return "inconclusive"
        is_better = change.basis != "budget" and -estimate.mean > max(change.limit, 3 * estimate.error())
        return "better" if is_better else "unchanged"

    def detectable(self, change: Change) -> float:
        return change.estimate.detectable(change.limit, self.alpha, self._most)

    def _more_could_settle(self, change: Change) -> bool:
        estimate = change.estimate
        if estimate.is_past_all_doubt(change.limit):
            return True
        if change.doubts:  # a disturbance may pass, so it gets one more look
            return bool(self.timing.disturbances) and estimate.processes < self.evidence.rules.latency.processes
        out_of_reach = estimate.mean + estimate.error() < estimate.needed(change.limit, self.alpha, self._most)
        return estimate.processes < self._most and not (out_of_reach and estimate.drift > estimate.spread / 2)

    def undecided(self, check: str, claim: str, change: Change) -> Outcomes:
        rule, processes = self.evidence.rules.latency, change.estimate.processes
        if not self.evidence.final and self._more_could_settle(change):
            yield More(processes=(processes // rule.processes + 1) * rule.processes, paired=change.basis == "paired")
        if rule.inconclusive == "off":
            return
        advice = "Raise `processes` or `time_budget` in the `latency` rule, or use a quieter runner."
        excused = math.expm1(change.estimate.excused)
        slower = (f"{_SLOWER_MACHINE} by {excused:.0%}, and the rest is within the noise.",) if excused else ()
        yield self.evidence.finding(
            check,
            f"Inconclusive after {plural(processes, 'process')}: {claim}",
            severity="warn" if self.evidence.rules.of(check).severity == "warn" else rule.inconclusive,
            details=change.doubts or slower,
            fix="Pass `--base REF`, so that a paired run settles it." if change.basis == "stored" else advice,
        )
