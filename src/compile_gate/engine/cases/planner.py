"""The planner: `next_step` is a pure function from the state of a case to its next step."""

import dataclasses
from collections.abc import Callable, Sequence

from compile_gate.checks.registry import TIMED
from compile_gate.checks.shared import distances, rounding
from compile_gate.checks.shared.context import MoreProcesses
from compile_gate.config.checks import Rules
from compile_gate.engine.cases import command_runs, conclusion, steps, variation_steps
from compile_gate.engine.cases.builds import RECORDED_PASSES
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.case_state import SECOND_OPINIONS, CaseState, learn
from compile_gate.engine.cases.steps import Build, BuildRequest, Done, Goal, Step, StepOutcome
from compile_gate.engine.workers.admission import Need
from compile_gate.schema import protocol
from compile_gate.schema.measurement import by_rank
from compile_gate.schema.results import CaseResult
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import ALIGNED, COMPILED, COMPILED_AGAIN, EAGER, PERTURBED, REFERENCE, Trait, Variant
from compile_gate.system import debug_log
from compile_gate.verdict import regions

# If a build takes no more than this share of the device's memory, second opinions are built at the same time as the
# subject instead of after it.
_SMALL_SHARE = 0.125
# Perturbed rounding flips a near tie in only some passes, so several are run.
_PERTURBED_PASSES = 6

Execute = Callable[[Step], tuple[StepOutcome, float]]


def _compares_values(case_config: CaseConfig, state: CaseState) -> bool:
    """Whether the case has checks that compare recorded values, and they can still run."""
    if case_config.spec.command:  # it records none, and its printed numbers are compared when it is judged
        return False
    return bool(case_config.recorded) and not state.is_broken(case_config.recorded)


def _on_any_rank(holds: Callable[[Comparison, Rules], bool], case_config: CaseConfig, comparison: Comparison) -> bool:
    """Whether `holds` is true for the comparison of at least one rank."""
    return any(holds(rank_comparison, case_config.rules) for rank_comparison in by_rank(comparison))


def _is_random(case_config: CaseConfig, state: CaseState) -> bool:
    """Whether the case is compiled and its eager build was seen to use random numbers."""
    return case_config.subject != EAGER and EAGER in state.built and state.built[EAGER].random


def _first_builds(case_config: CaseConfig, state: CaseState) -> tuple[Variant, ...]:
    """Return the variants of sample 0, including the base revision's under `--against`."""
    if case_config.pairing == "against" and state.base == "present":
        return (*case_config.builds, *case_config.base_builds)
    return case_config.builds


def _footprint(case_config: CaseConfig, state: CaseState) -> int | None:
    """Return the bytes that one build takes: as measured, or else as expected, or None if that is unknown."""
    measured = (built.footprint_bytes for variant, built in state.built.items() if variant not in SECOND_OPINIONS)
    return max(measured, default=case_config.footprint_bytes)


def _must_run_one_at_a_time(case_config: CaseConfig, state: CaseState, builds: int) -> bool:
    """Whether this many builds must run one at a time."""
    if state.alone:
        return True
    footprint = _footprint(case_config, state) or 1
    return builds > 1 and builds * footprint > case_config.capacity.device_bytes


def _start(
    case_config: CaseConfig, state: CaseState, requests: Sequence[BuildRequest], goal: Goal | None = None
) -> steps.StartStep:
    """Return a step that starts these builds, and reserves memory for them."""
    footprint = _footprint(case_config, state)
    size_bytes = None
    if footprint is not None:
        size_bytes = footprint * len(requests)
    need = Need(size_bytes=size_bytes, alone=state.alone)
    return steps.StartStep(requests=tuple(requests), need=need, goal=goal or state.goal)


def _request_first_build(case_config: CaseConfig, variant: Variant) -> BuildRequest:
    """Return the build request for a variant of sample 0."""
    recorded: frozenset[str] = frozenset()
    if variant in case_config.builds:
        recorded = case_config.recorded
    # The base compiles after the change. If both compiled at once, each would autotune separately, and they could pick
    # different kernels by chance.
    after = None
    if case_config.is_tuned and variant == of_base(COMPILED):
        after = Build(variant=COMPILED)
    readings = case_config.readings(variant)
    return BuildRequest(build=Build(variant=variant), recorded=recorded, readings=readings, after=after)


def _start_first_builds(case_config: CaseConfig, state: CaseState) -> steps.StartStep | None:
    """Return a step that starts the builds of sample 0, or None if none can start now.

    They all start at once, unless they are known not to fit.
    """
    first = _first_builds(case_config, state)
    waiting = [variant for variant in first if variant not in state.measurements]
    if state.live or not waiting:
        return None
    if _must_run_one_at_a_time(case_config, state, len(first)):
        waiting = waiting[:1]
    requests = [_request_first_build(case_config, variant) for variant in waiting]
    return _start(case_config, state, requests)


def _reference_draws(case_config: CaseConfig, state: CaseState) -> bool:
    """Whether the reference must sample its random values too.

    In half precision, rounding can shift the mean of a random value, and more so in eager than in compiled code.
    """
    return _is_random(case_config, state) and state.built[EAGER].half_precision and "randomness" in case_config.recorded


def _request_second_opinion(case_config: CaseConfig, state: CaseState, variant: Variant) -> BuildRequest:
    """Return the build request for a second opinion: the reference, the aligned or the perturbed variant."""
    eager = state.built[EAGER]
    if variant == PERTURBED:
        passes = _PERTURBED_PASSES
    elif variant == ALIGNED or eager.repeats:
        passes = 1
    else:
        passes = RECORDED_PASSES
    return BuildRequest(
        build=Build(variant=variant),
        recorded=case_config.recorded,
        passes=passes,
        half_precision=eager.half_precision,
        draws=variant == REFERENCE and _reference_draws(case_config, state),
    )


def _is_untried(state: CaseState, variant: Variant) -> bool:
    """Whether this variant has not been built, has not failed, and is not being built."""
    return variant not in state.built | state.unavailable and Build(variant=variant) not in state.live


def _wants_aligned(case_config: CaseConfig, state: CaseState) -> bool:
    """Whether the case still needs the compiled build that draws the same random numbers as eager.

    It does not if that build agreed in an earlier run, and neither eager's values nor the graphs have changed since.
    """
    if not _is_untried(state, ALIGNED) or not _is_random(case_config, state):
        return False
    if Trait.TORCH_KERNELS not in case_config.spec.builder(COMPILED).traits:  # it has generators of its own
        return False
    digests = state.random_digests
    is_known = all(digests) and digests == case_config.aligned_agreed_in[: len(digests)]
    return "randomness" in case_config.recorded and not is_known


def _is_uncached(case_config: CaseConfig, state: CaseState) -> bool:
    """Whether a fresh process would have to compile the subject again."""
    subject = state.built.get(case_config.subject)
    return subject is not None and subject.uncached


def _wants_borrowed_reference(case_config: CaseConfig, state: CaseState) -> bool:
    """Whether to record the reference in the live eager build now.

    A half-precision model usually needs a reference, so it gets one while the subject is still compiling.
    """
    if state.borrowed != "untried" or case_config.subject == EAGER:
        return False
    eager = state.built.get(EAGER)
    if not eager or not eager.repeats or not eager.stateless:
        return False
    if case_config.spec.processes > 1:  # a rank that fails to record it would end the whole eager build
        return False
    if state.comparison:
        return _on_any_rank(rounding.wants_reference, case_config, state.comparison)
    tolerance = case_config.tolerances.get("numerics")
    return eager.half_precision and not eager.random and tolerance is not None and not tolerance.stated


def _step_while_compiling(case_config: CaseConfig, state: CaseState) -> Step | None:
    """Return a step on values that need not wait for the builds that are still compiling, if there is one."""
    settled = [build for build in state.live if build.sample == 0 and build not in state.pending]
    is_small = _SMALL_SHARE * case_config.capacity.device_bytes >= (_footprint(case_config, state) or 0)
    opinions = []
    if _wants_aligned(case_config, state):
        opinions.append(ALIGNED)
    if _is_untried(state, REFERENCE) and _reference_draws(case_config, state):
        opinions.append(REFERENCE)
    if settled and is_small and not state.alone and opinions:
        requests = tuple(_request_second_opinion(case_config, state, opinion) for opinion in opinions)
        return steps.StartStep(requests=requests, need=None, goal=state.goal)
    if Build(variant=EAGER) in settled and _wants_borrowed_reference(case_config, state):
        return steps.BorrowReferenceStep(by=Build(variant=EAGER))
    undrawn = tuple(
        build for build in settled if build.variant in case_config.builds and build.variant not in state.drawn
    )
    if undrawn and _is_random(case_config, state):
        return steps.SampleRandomStep(builds=undrawn)
    return None


def _compare(case_config: CaseConfig, state: CaseState) -> steps.CompareStep | None:
    """Return a step that compares the subject with eager, if it is built and that comparison is not done yet."""
    has_reference = REFERENCE in state.built or state.borrowed == "recorded"
    request = protocol.Compare(
        subject=case_config.subject,
        eager=EAGER,
        tolerances=case_config.tolerances,
        reference=REFERENCE if has_reference else None,
        aligned=ALIGNED if ALIGNED in state.built else None,
        perturbed=PERTURBED if PERTURBED in state.built else None,
    )
    is_due = case_config.subject in state.built and request != state.compared and state.live[0].sample == 0
    if not is_due:
        return None
    return steps.CompareStep(by=state.live[0], request=request)


def _record_in_base(case_config: CaseConfig, state: CaseState) -> steps.StartStep | None:
    """Return a step that records the base revision's values, if they are needed.

    Under `--against`, only the base's own values can show whether a large distance from eager is new.
    """
    if case_config.pairing != "against" or state.base != "present" or state.comparison is None:
        return None
    if not _compares_values(case_config, state):
        return None
    if not _on_any_rank(distances.could_fail, case_config, state.comparison):
        return None
    for variant in map(of_base, case_config.builds):  # one at a time, so that they fit if a single build does
        if variant not in state.base_recorded:
            build_request = BuildRequest(build=Build(variant=variant), recorded=case_config.recorded)
            return _start(case_config, state, [build_request])
    return None


def _compare_in_base(case_config: CaseConfig, state: CaseState) -> steps.CompareStep | None:
    """Return a step that compares the base revision's subject with its eager build, if that is due."""
    subject = of_base(case_config.subject)
    if subject not in state.base_recorded or state.base_comparison:
        return None
    request = protocol.Compare(subject=subject, eager=of_base(EAGER), tolerances=case_config.tolerances)
    return steps.CompareStep(by=state.live[0], request=request)


def _time_live_builds(case_config: CaseConfig, state: CaseState) -> Step | None:
    """Return a step that times the live, untimed builds of one sample, if there are any."""
    if not case_config.timed or state.is_broken(case_config.timed):
        return None
    untimed = [build for build in state.live if build.variant in case_config.timed_as and build not in state.timed]
    if not untimed:
        return None
    sample = untimed[0].sample
    together = {case_config.timed_as[build.variant]: build for build in untimed if build.sample == sample}
    rule = case_config.rules.latency
    rounds = rule.processes if sample == 0 and _is_uncached(case_config, state) else 1
    return steps.TimeStep(builds=together, tolerance=rule.tolerance, rounds=rounds)


def _attribute_cost(case_config: CaseConfig, state: CaseState) -> steps.AttributeCostStep | None:
    """Return a step that attributes the subject's cost to source lines, if that is needed.

    The cost per line shows where a cost grew, and is stored in a new baseline. A case in which nothing changed needs
    neither.
    """
    subject = Build(variant=case_config.subject)
    if not case_config.defers_shares or state.cost_attributed or subject not in state.live or state.screening:
        return None
    result, asked = conclusion.judged(case_config, state)
    moved = any(figure.status not in ("unchanged", "new") for figure in result.figures)
    if moved or asked or any(finding.acceptable for finding in result.findings):
        return steps.AttributeCostStep(by=subject, quietly=bool(state.samples))
    return None


def _step_for_live_builds(case_config: CaseConfig, state: CaseState) -> Step:
    """Return the next step for the live builds.

    The order is: wait, compare, time, run the probes, attribute the cost, try variations, stop. Steps that are not
    needed are skipped.
    """
    compares = _compares_values(case_config, state)
    if compares:
        step = _step_while_compiling(case_config, state)
        if step:
            return step

    if state.pending:
        if state.pending[0].sample == 0:  # await these one by one, because each that settles may unblock other work
            return steps.AwaitStep(builds=state.pending[:1])
        return steps.AwaitStep(builds=state.pending)

    if compares:
        step = _compare(case_config, state)
        if step:
            return step
        step = _compare_in_base(case_config, state)
        if step:
            return step

    step = _time_live_builds(case_config, state)
    if step:
        return step

    first = (build for build in state.live if build.sample == 0 and build.variant not in SECOND_OPINIONS)
    unprobed = tuple(build for build in first if build.variant not in state.measurements)
    if unprobed:
        return steps.RunProbesStep(builds=unprobed)

    step = _attribute_cost(case_config, state)
    if step:
        return step
    step = variation_steps.for_live_builds(case_config, state)
    if step:
        return step
    return steps.StopStep()


def _second_opinion(case_config: CaseConfig, state: CaseState) -> Variant | None:
    """Return the next extra variant to build to explain a difference from eager, or None if none is needed."""
    if case_config.spec.command:
        return command_runs.second_opinion(case_config, state)
    if state.comparison is None or not _compares_values(case_config, state):
        return None
    comparison = state.comparison
    if _is_untried(state, REFERENCE):
        # A borrowed reference ran in the eager process, and may have reused low-precision caches. If it reports a
        # mismatch, confirm that in a fresh process.
        if state.borrowed == "recorded" and _on_any_rank(rounding.fails_against_reference, case_config, comparison):
            return REFERENCE
        if _reference_draws(case_config, state) and _on_any_rank(rounding.differs_at_random, case_config, comparison):
            return REFERENCE
        if _on_any_rank(rounding.wants_reference, case_config, comparison):
            return REFERENCE
    if _is_untried(state, PERTURBED) and _on_any_rank(distances.wants_perturbation, case_config, comparison):
        return PERTURBED
    if _wants_aligned(case_config, state):
        return ALIGNED
    return None


def _first_to_time(case_config: CaseConfig, requests: list[BuildRequest]) -> list[BuildRequest]:
    """Return the builds to start next, for a case whose builds otherwise run one at a time."""
    first = requests[0].build
    if not case_config.pairs_side_by_side or first.variant == EAGER:
        return requests[:1]
    return [request for request in requests if request.build.sample == first.sample and request.build.variant != EAGER]


def _start_more_samples(case_config: CaseConfig, state: CaseState, goal: Goal) -> steps.StartStep | None:
    """Return a step that starts the next builds to time for `goal`, or None if there are no more.

    A sample that was begun is finished even if the time budget is spent.
    """
    if not state.samples or state.is_broken(case_config.timed):
        return None
    variants = case_config.builds
    if goal.paired:
        variants += (of_base(case_config.subject),)
    one_at_a_time = _must_run_one_at_a_time(case_config, state, len(variants))

    def untimed(number: int) -> list[BuildRequest]:
        """Return a request for each build of this sample that has not been timed."""
        builds = [Build(variant=variant, sample=number) for variant in variants]
        # Builds that run one at a time swap their order with each sample, so that a drift in the machine's speed
        # favours neither.
        if one_at_a_time and number % 2 == 1:
            builds.reverse()
        return [BuildRequest(build=build) for build in builds if build not in state.timed]

    sample_count = len(state.samples)
    requests = []
    if sample_count > 1 and goal == state.goal:
        requests = untimed(sample_count - 1)
    if not requests and sample_count < goal.samples and not conclusion.time_is_spent(case_config, state):
        footprint = _footprint(case_config, state) or 1
        builds_at_once = min(case_config.capacity.builds, case_config.capacity.share_bytes // footprint)
        samples_at_once = max(1, builds_at_once // len(variants))
        for number in range(sample_count, min(goal.samples, sample_count + samples_at_once)):
            requests += untimed(number)
    if not requests:
        return None
    if one_at_a_time:
        requests = _first_to_time(case_config, requests)
    return _start(case_config, state, requests, goal)


def _is_worth_another_run(result: CaseResult) -> bool:
    """Whether more timing could change a region's verdict. Each sample takes another run of the whole script."""
    if regions.has_other_shapes(result):
        return False
    fails_anyway = any(finding.severity == "fail" and finding.check not in TIMED for finding in result.findings)
    times = (figure for figure in result.figures if figure.check == "latency")
    may_pay_for_it = any(figure.baseline and figure.now < figure.baseline for figure in times)
    return may_pay_for_it or not fails_anyway


def _wanted_processes(
    case_config: CaseConfig, state: CaseState, result: CaseResult, asked: MoreProcesses | None
) -> MoreProcesses | None:
    """Return how many processes to have times from, or None if no more are needed.

    That is what the checks asked for. If they asked for nothing and the result may become a baseline, it is the number
    that a baseline needs.
    """
    timing = result.measurement.timing if result.measurement else None
    if timing is None or result.wrong or case_config.explaining:
        return None
    if case_config.spec.is_region:  # its baseline has the times of one process
        return asked if _is_worth_another_run(result) else None
    if _is_uncached(case_config, state):  # its baseline has the times of several rounds in one process
        return asked
    may_be_accepted = (
        case_config.refreshing
        or result.new
        or result.verdict == "fail"
        or any(finding.acceptable for finding in result.findings)
        or any(figure.status == "better" and figure.check == "latency" for figure in result.figures)
    )
    if asked is None and may_be_accepted and timing.processes < case_config.rules.latency.processes:
        return MoreProcesses(processes=case_config.rules.latency.processes, paired=bool(timing.base))
    return asked


def _wants_warm_run(case_config: CaseConfig, state: CaseState, result: CaseResult) -> bool:
    """Whether to run a command again for its memory. Compiling takes memory too, and the caches are warm now."""
    if not case_config.spec.command or not _is_untried(state, COMPILED_AGAIN):
        return False
    return any(figure.check == "memory" and figure.status == "worse" for figure in result.figures)


def _finish_or_sample_more(case_config: CaseConfig, state: CaseState) -> Step | Done:
    """Run the checks, and return the result, or the next step if more timing samples are needed."""
    result, asked = conclusion.judged(case_config, state)
    if _wants_warm_run(case_config, state, result):
        return _start(case_config, state, [BuildRequest(build=Build(variant=COMPILED_AGAIN))])
    more = _wanted_processes(case_config, state, result, asked)
    timing = result.measurement.timing if result.measurement else None
    if more is None or timing is None:
        return Done(result=result)
    paired = more.paired or any("base" in sample.blocks for sample in state.samples.values())
    if paired and state.base == "unknown":
        return steps.FindBaseStep()
    timed_processes = timing.processes
    if more.paired:
        timed_processes = len(timing.base_ratios)
    lacking = more.processes - timed_processes
    goal = Goal(samples=len(state.samples) + lacking, paired=paired)
    start = _start_more_samples(case_config, state, goal)
    if start:
        return start
    return Done(result=result)


def next_step(case_config: CaseConfig, state: CaseState) -> Step | Done:
    """Return the next step of a case, or `Done` with its result."""
    if state.abandoned:
        return steps.StopStep()
    if state.fatal:
        return Done(result=conclusion.unmeasured(case_config, state, state.fatal))
    if case_config.pairing == "against" and state.base == "unknown":
        return steps.FindBaseStep()
    start = _start_first_builds(case_config, state)
    if start:
        return start
    if state.live:
        return _step_for_live_builds(case_config, state)
    opinion = _second_opinion(case_config, state)
    if opinion:
        return _start(case_config, state, [_request_second_opinion(case_config, state, opinion)])
    start = _record_in_base(case_config, state)
    if start:
        return start
    confirmation = variation_steps.next_confirmation(case_config, state)
    if confirmation:
        return confirmation
    # Times are checked only once a goal is reached, because each look at them is a chance for a false alarm.
    start = _start_more_samples(case_config, state, state.goal)
    if start:
        return start
    return _finish_or_sample_more(case_config, state)


class CasePlan:
    """A case on its way through the planner's steps. `step` is the next one.

    `execute` does one step, and returns its outcome and the seconds that it took.
    """

    def __init__(self, case_config: CaseConfig, execute: Execute) -> None:
        self._case_config = case_config
        self._execute = execute
        self.state = CaseState(alone=case_config.spec.exclusive or bool(case_config.spec.command))
        self.step = next_step(case_config, self.state)

    def advance(self) -> None:
        """Do the next step."""
        assert not isinstance(self.step, Done)
        debug_log.log.debug("%s: starting %s", self._case_config.spec.id, type(self.step).__name__)
        outcome, step_seconds = self._execute(self.step)
        self.state = learn(self._case_config, self.state, self.step, outcome, step_seconds)
        self.step = next_step(self._case_config, self.state)

    def result(self) -> CaseResult:
        """Do the remaining steps, and return the result."""
        while not isinstance(self.step, Done):
            self.advance()
        builds = {variant.label: built.seconds for variant, built in self.state.built.items()}
        seconds = {phase: round(spent, 2) for phase, spent in self.state.seconds.items()}
        return dataclasses.replace(self.step.result, seconds=seconds, build_seconds=builds)


def run_case(case_config: CaseConfig, execute: Execute) -> CaseResult:
    """Run the planner's steps until the case is done, and return its result."""
    return CasePlan(case_config, execute).result()
