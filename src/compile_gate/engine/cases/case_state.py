"""The state of a case so far, and the pure functions that add each step's outcome to it."""

import dataclasses
from dataclasses import field
from typing import Literal, cast

from compile_gate.engine.cache import digest
from compile_gate.engine.cases import steps
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.steps import Build, Failed, Goal, Step, StepOutcome
from compile_gate.engine.durations import SAMPLING
from compile_gate.engine.timing.samples import Sample
from compile_gate.schema import protocol
from compile_gate.schema.measurement import Measurement, Missing
from compile_gate.schema.record import Record
from compile_gate.schema.sources import Share
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import ALIGNED, COMPILED, EAGER, PERTURBED, REFERENCE, Revision, Variant
from compile_gate.schema.variations import Variation, WrongVariation

# Extra builds that help to explain a difference from eager, and are made only when needed. If one fails, the case goes
# on, unless the reference runs out of memory even with the device to itself.
SECOND_OPINIONS = (REFERENCE, ALIGNED, PERTURBED)
_PHASES = {
    steps.FindBaseStep: "finding the base",
    steps.StartStep: "building",
    steps.AwaitStep: "building",
    steps.BorrowReferenceStep: "reference",
    steps.SampleRandomStep: "drawing",
    steps.CompareStep: "comparing",
    steps.TimeStep: "timing",
    steps.RunProbesStep: "counting",
    steps.AttributeCostStep: "dividing",
    steps.DescribeStep: "variations",
    steps.TryVariationsStep: "variations",
    steps.ConfirmVariationStep: "confirming variations",
    steps.StopStep: "stopping",
}


class CaseState(Record):
    """What has been built, measured and compared for one case so far."""

    alone: bool = False  # builds run one at a time, and have the device to themselves
    base: Literal["unknown", "present", "absent"] = "unknown"
    base_problem: str = ""  # why the base revision could not run the case
    base_doubt: str = ""  # why the base revision may have run some of the change's code
    live: tuple[Build, ...] = ()
    pending: tuple[Build, ...] = ()  # the live builds that have not settled yet
    abandoned: bool = False  # a step failed, and the live builds must be stopped
    fatal: Failed | None = None  # the failure that ends the case
    built: dict[Variant, protocol.Built] = field(default_factory=dict)
    borrowed: Literal["untried", "recorded", "failed"] = "untried"  # the reference recorded in the eager build
    drawn: frozenset[Variant] = frozenset()  # the variants whose random values were sampled
    compared: protocol.Compare | None = None  # the request that gave `comparison`
    comparison: Comparison | None = None
    base_recorded: frozenset[Variant] = frozenset()  # the base revision's builds that were asked to record values
    base_comparison: Comparison | None = None  # the base revision's compiled values against its eager ones
    measurements: dict[Variant, Measurement] = field(default_factory=dict)  # what the probes measured
    cost_attributed: bool = False  # an `AttributeCostStep` was tried
    descriptions: dict[Variant, protocol.BuildDescription] = field(default_factory=dict)
    screening: steps.Screening | None = None
    # Each variation that fresh builds have checked, with its fault if it has one.
    confirmed: dict[tuple[Variation, Revision], WrongVariation | None] = field(default_factory=dict)
    unavailable: dict[Variant, str] = field(default_factory=dict)  # second opinions that failed, and why
    timed: frozenset[Build] = frozenset()
    samples: dict[int, Sample] = field(default_factory=dict)
    goal: Goal = Goal()
    broken: tuple[Missing, ...] = ()  # checks that cannot run because of an error in the gate itself
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    @property
    def random_digests(self) -> tuple[str, ...]:
        """What the aligned build's answer depends on, as far as it is known: eager's values, and then the graphs."""
        if EAGER not in self.built:
            return ()
        eager = self.built[EAGER]
        digests = [digest(eager.digest, sorted(eager.packages.items())) if eager.digest else ""]
        if COMPILED in self.built:
            digests.append(self.built[COMPILED].digest)
        return tuple(digests)

    def is_broken(self, checks: frozenset[str]) -> bool:
        """Whether any of these checks cannot run because of an error in the gate itself."""
        return any(missing.check in checks for missing in self.broken)


def _mark_broken(state: CaseState, checks: frozenset[str], reason: str) -> CaseState:
    """Return the state with these checks marked as not measured, for this reason."""
    lost = (Missing(check=check, reason=reason, blind=True) for check in sorted(checks))
    return dataclasses.replace(state, broken=(*state.broken, *lost))


def _start_over(state: CaseState) -> CaseState:
    """Return the state without its measurements, which were taken under other conditions than the next will be."""
    return CaseState(
        alone=state.alone,
        base=state.base,
        base_problem=state.base_problem,
        live=state.live,
        abandoned=bool(state.live),
        seconds=state.seconds,
    )


def _after_failed_opinion(state: CaseState, failed: Failed) -> CaseState:
    """Return the state after a second-opinion build failed. The other live builds go on.

    A build that ran out of memory is retried alone. If the reference runs out again, the case ends in an error, because
    a verdict without it would depend on what else was on the device.
    """
    variant = failed.variant
    others = [build for build in state.live if build.variant != variant]
    state = dataclasses.replace(
        state,
        built={built_variant: built for built_variant, built in state.built.items() if built_variant != variant},
        pending=tuple(build for build in state.pending if build.variant != variant),
        abandoned=not others,
    )
    if failed.worker_failure.kind == "resources" and not state.alone:
        state = dataclasses.replace(state, alone=True)
        return _start_over(state) if others else state  # the other builds may have been killed with it
    if failed.worker_failure.kind == "resources" and variant == REFERENCE:
        return dataclasses.replace(state, fatal=failed)
    return dataclasses.replace(state, unavailable=state.unavailable | {variant: failed.worker_failure.message})


def _after_failure(case_config: CaseConfig, state: CaseState, step: Step, failed: Failed) -> CaseState:
    """Return the state after a failed step: the case goes on without that step, starts over, or ends."""
    kind = failed.worker_failure.kind
    variant = failed.variant
    if isinstance(step, steps.BorrowReferenceStep):
        return dataclasses.replace(state, borrowed="failed")
    if isinstance(step, steps.AttributeCostStep):  # no verdict depends on the cost per line
        return dataclasses.replace(state, cost_attributed=True)
    if isinstance(step, steps.DescribeStep):  # everything but the variations has been measured by now
        described = {build.variant: protocol.BuildDescription() for build in step.builds}
        screening = state.screening or steps.Screening(problem=failed.worker_failure.message)
        return dataclasses.replace(state, descriptions=state.descriptions | described, screening=screening)
    # Ranks lose sync when one of them stops in the middle of its passes, so the only failure that they survive is that
    # of a comparison.
    if case_config.spec.processes > 1:
        is_survivable = isinstance(step, steps.CompareStep)
    else:
        is_survivable = isinstance(step, (steps.SampleRandomStep, steps.CompareStep, steps.TimeStep))
    if kind == "gate" and is_survivable:
        lost_checks = case_config.recorded
        if isinstance(step, steps.TimeStep):
            lost_checks = case_config.timed
        return _mark_broken(state, lost_checks, failed.worker_failure.message)
    if variant in SECOND_OPINIONS and not case_config.spec.command:  # any run of a command must succeed
        return _after_failed_opinion(state, failed)
    state = dataclasses.replace(state, abandoned=bool(state.live))
    if kind == "resources" and not state.alone:
        return _start_over(dataclasses.replace(state, alone=True))
    if isinstance(step, steps.FindBaseStep):
        return dataclasses.replace(state, base="absent", base_problem=failed.worker_failure.message)
    if variant.revision is Revision.BASE and kind in ("raised", "skip", "declaration", "parted"):
        return _start_over(dataclasses.replace(state, base="absent", base_problem=failed.worker_failure.message))
    return dataclasses.replace(state, fatal=failed)


def _after_building(case_config: CaseConfig, state: CaseState, replies: dict[Build, protocol.Built]) -> CaseState:
    """Return the state with the replies of builds that have settled."""
    state = dataclasses.replace(state, pending=tuple(build for build in state.pending if build not in replies))
    for built in replies.values():
        if built.doubt and not state.base_doubt:
            state = dataclasses.replace(state, base_doubt=built.doubt)
    first = {build.variant: built for build, built in replies.items() if build.sample == 0}
    for variant, built in first.items():
        if built.recording_problem and variant in SECOND_OPINIONS:
            return dataclasses.replace(state, unavailable=state.unavailable | {variant: built.recording_problem})
        if built.recording_problem and not state.is_broken(case_config.recorded):
            state = _mark_broken(state, case_config.recorded, built.recording_problem)
    # A separate reference build replaces a borrowed reference under the same name, so the values must be compared
    # again.
    if REFERENCE in first:
        state = dataclasses.replace(state, compared=None)
    return dataclasses.replace(state, built=state.built | first)


def _after_timing(state: CaseState, step: steps.TimeStep, sample: Sample) -> CaseState:
    """Return the state with this sample, merged with any earlier part that has the same number."""
    (number,) = {build.sample for build in step.builds.values()}
    if number in state.samples:
        sample = state.samples[number].followed_by(sample)
    timed = state.timed.union(step.builds.values())
    return dataclasses.replace(state, timed=timed, samples=state.samples | {number: sample})


def _phase(state: CaseState, step: Step) -> str:
    """Return the name of the phase that this step's time is added to."""
    if any(build.sample for build in state.live):
        # The base's first build may compile with an empty cache, so it says little about what further samples cost and
        # does not count toward the time budget.
        of_base = {build for build in (*state.live, *state.timed) if build.variant.revision is Revision.BASE}
        if of_base and of_base.issubset(state.live):
            return "the first pair"
        return SAMPLING
    if state.live and state.live[0].variant in SECOND_OPINIONS:
        return state.live[0].variant.label
    return _PHASES[type(step)]


def learn(case_config: CaseConfig, state: CaseState, step: Step, outcome: StepOutcome, seconds: float) -> CaseState:
    """Return the state with a step's outcome added.

    `seconds` is how long the step took, not counting waits for memory or for the device lock.
    """
    if isinstance(step, steps.StartStep):
        builds = tuple(build_request.build for build_request in step.requests)
        state = dataclasses.replace(state, live=state.live + builds, pending=state.pending + builds, goal=step.goal)
        recording = {build_request.build.variant for build_request in step.requests if build_request.recorded}
        of_the_base = {variant for variant in recording if variant.revision is Revision.BASE}
        state = dataclasses.replace(state, base_recorded=state.base_recorded | of_the_base)
    phase = _phase(state, step)
    state = dataclasses.replace(state, seconds=state.seconds | {phase: state.seconds.get(phase, 0.0) + seconds})
    if isinstance(outcome, Failed):
        return _after_failure(case_config, state, step, outcome)
    match step:
        case steps.FindBaseStep():
            return dataclasses.replace(state, base="present" if outcome else "absent")
        case steps.StartStep():
            return state
        case steps.AwaitStep():
            return _after_building(case_config, state, cast(dict[Build, protocol.Built], outcome))
        case steps.BorrowReferenceStep():
            return dataclasses.replace(state, borrowed="recorded")
        case steps.SampleRandomStep():
            return dataclasses.replace(state, drawn=state.drawn.union(build.variant for build in step.builds))
        case steps.CompareStep() if step.request.subject.revision is Revision.BASE:
            return dataclasses.replace(state, base_comparison=cast(Comparison, outcome))
        case steps.CompareStep():
            return dataclasses.replace(state, compared=step.request, comparison=cast(Comparison, outcome))
        case steps.TimeStep():
            return _after_timing(state, step, cast(Sample, outcome))
        case steps.RunProbesStep():
            measurements = {build.variant: found for build, found in cast(dict[Build, Measurement], outcome).items()}
            return dataclasses.replace(state, measurements=state.measurements | measurements)
        case steps.AttributeCostStep():
            found = dataclasses.replace(state.measurements[step.by.variant], shares=cast(tuple[Share, ...], outcome))
            return dataclasses.replace(
                state, measurements=state.measurements | {step.by.variant: found}, cost_attributed=True
            )
        case steps.DescribeStep():
            described = cast(dict[Build, protocol.BuildDescription], outcome)
            descriptions = {build.variant: description for build, description in described.items()}
            return dataclasses.replace(state, descriptions=state.descriptions | descriptions)
        case steps.TryVariationsStep():
            return dataclasses.replace(state, screening=cast(steps.Screening, outcome))
        case steps.ConfirmVariationStep():
            confirmed = {(step.variation, step.revision): cast(WrongVariation | None, outcome)}
            return dataclasses.replace(state, confirmed=state.confirmed | confirmed)
        case steps.StopStep():
            return dataclasses.replace(state, live=(), pending=(), abandoned=False)
