"""What `latency` and `speedup` share: when a time fails, when to ask for more processes, and when to give up."""

import math
from dataclasses import dataclass
from statistics import geometric_mean

from compile_gate.judge.amounts import Amount
from compile_gate.judge.evidence import Evidence, More, Outcomes
from compile_gate.judge.programs import same_graph_autotuned
from compile_gate.judge.timing import statistics
from compile_gate.judge.timing.statistics import Estimate
from compile_gate.judge.timing.stored import StoredComparison, noise_of
from compile_gate.records.measurement import differences
from compile_gate.records.results import Status
from compile_gate.records.timing import Timing
from compile_gate.records.wording import plural

_ALWAYS_DOUBT = math.log(1.2)  # a reading this much slower is inconclusive, however wide its error is
_AUTOTUNER_EXPLAINS = math.log(1.5)  # two compiles of one graph lay 22% apart on an H100


def limit_of(tolerance: float, floor_us: float, before_us: float) -> float:
    return math.log1p(max(tolerance, floor_us / before_us))


@dataclass(frozen=True)
class TimedCase:
    """The times of one case, with all that decides what they prove."""

    evidence: Evidence
    timing: Timing

    @property
    def noise(self) -> statistics.Noise:
        return noise_of(self.evidence.now)

    @property
    def most(self) -> int:
        return statistics.LOOKS * self.evidence.rules.latency.processes

    @property
    def alpha(self) -> float:
        """The run's allowance of false alarms, shared out over its cases, their timed figures and the looks."""
        rules = self.evidence.rules
        budgets = (rules.latency.max, rules.latency.max_p95, rules.speedup.min, *rules.latency.max_stage.values())
        figures = 2 + len(self.timing.subject.stages_us) + sum(budget is not None for budget in budgets)
        return statistics.RUN_FALSE_ALARMS / (self.evidence.cases * figures * statistics.LOOKS)

    @property
    def other_hardware(self) -> list[str]:
        before, now = self.evidence.before, self.evidence.now
        return differences(before.environment.hardware(), now.environment.hardware()) if before else []

    @property
    def stored(self) -> Timing | None:
        """The baseline's times, if they can be compared with these."""
        before = self.evidence.before
        return before.timing if before and not self.other_hardware and self.evidence.pairing != "against" else None

    @property
    def against_stored(self) -> StoredComparison:
        assert self.evidence.before and self.stored
        return StoredComparison(self.evidence.now, self.evidence.before)

    def _does_more_work(self) -> bool:
        now, before, rule = self.evidence.now.flops, self.evidence.before, self.evidence.rules.flops
        if not now or not before or not before.flops:
            return False
        return Amount("flops", "", now.per_call, before.flops.per_call, rule.tolerance, rule.floor).status == "worse"

    def _slower_machine(self, estimate: Estimate, limit: float) -> tuple[str, ...]:
        """Says so if the control slowed enough to explain a change against stored times, and eager slowed too."""
        now, before = self.timing, self.stored
        if self.evidence.now.environment.cuda:
            return ()  # the estimate has been corrected for the host
        if not estimate.drift or not before or not before.control_us or not now.control_us:
            return ()
        if (eager := self.against_stored.eager_change) is not None and eager < estimate.mean / 2:
            return ()
        # Which core the case depends on is not known, so this is the most that the machine can explain.
        ratio = geometric_mean(max(each) for each in now.control_us) / geometric_mean(map(min, before.control_us))
        if estimate.mean > limit + math.log(ratio):
            return ()
        return (f"The machine is slower than for the baseline: a fixed loop takes up to {ratio - 1:.0%} longer.",)

    def _other_kernels(self, estimate: Estimate) -> tuple[str, ...]:
        """Says so if the stored times are of another compile's choice. All processes of a run share one choice."""
        now, before = self.evidence.now, self.evidence.before
        if not (estimate.drift and before and now.kernels and before.kernels) or estimate.mean > _AUTOTUNER_EXPLAINS:
            return ()
        if now.kernels.families == before.kernels.families or not same_graph_autotuned(now, before):
            return ()
        return ("The graph has not grown, but the autotuner chose other kernels than for the baseline.",)

    def _at_fault(self, estimate: Estimate, limit: float) -> tuple[str, ...]:
        """The reasons to blame the machine or the autotuner for a slowdown, and not the code."""
        return (*self.timing.disturbances, *self._slower_machine(estimate, limit), *self._other_kernels(estimate))

    def _excused(self, estimate: Estimate, limit: float, paired: bool) -> bool:
        """Such reasons do not apply to a pair, whose builds they slow alike, or to code that does more work."""
        return bool(self._at_fault(estimate, limit)) and not paired and not self._does_more_work()

    def status(self, estimate: Estimate, limit: float, *, paired: bool = False) -> Status:
        answer = estimate.answer(limit, self.alpha)
        if answer == "beyond" and not self._excused(estimate, limit, paired):
            return "worse"
        # Against a stored baseline, a reading within its own standard error is no reason for doubt.
        if answer != "within" and (not estimate.drift or estimate.mean > min(estimate.error(), _ALWAYS_DOUBT)):
            return "inconclusive"
        return "better" if -estimate.mean > max(limit, 3 * estimate.error()) else "unchanged"

    def more(self, estimate: Estimate, limit: float, *, paired: bool = False) -> More | None:
        """More processes, if they can be had and could still prove the slowdown."""
        hopeless = estimate.drift and estimate.mean + estimate.error() < estimate.needed(limit, self.alpha, self.most)
        if (
            self.evidence.final
            or estimate.processes >= self.most
            or (hopeless and estimate.drift > estimate.spread / 2)
        ):
            return None
        step = self.evidence.rules.latency.processes
        # A disturbance may pass, so it gets one more look.
        if self._excused(estimate, limit, paired) and (estimate.processes >= step or not self.timing.disturbances):
            return None
        return More(processes=(estimate.processes // step + 1) * step, paired=paired)

    def undecided(self, check: str, claim: str, estimate: Estimate, limit: float, *, paired: bool = False) -> Outcomes:
        if more := self.more(estimate, limit, paired=paired):
            yield more
        severity = self.evidence.rules.latency.inconclusive
        if severity == "off":
            return
        at_fault = self._at_fault(estimate, limit)
        if at_fault and not paired and not self._other_kernels(estimate):
            advice = "Run again on a quiet machine, or time both revisions side by side with `--base REF`."
        elif estimate.drift:
            advice = "Pass `--base REF`, so that a paired run settles it."
        else:
            advice = "Raise `processes` or `time_budget` in the `latency` rule, or use a quieter runner."
        yield self.evidence.finding(
            check,
            f"Inconclusive after {plural(estimate.processes, 'process')}: {claim}",
            severity="warn" if self.evidence.rules.of(check).severity == "warn" else severity,
            details=at_fault,
            fix=advice,
        )
