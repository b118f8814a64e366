"""What is known about a case so far, and what each step's outcome adds to it. Pure."""

import dataclasses
from dataclasses import field
from typing import Literal, cast

from compile_gate.engine.cases import steps
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.steps import Build, Failed, Goal, Step, StepOutcome
from compile_gate.engine.timing.samples import Sample
from compile_gate.schema import protocol
from compile_gate.schema.measurement import Measurement, Missing
from compile_gate.schema.record import Record
from compile_gate.schema.sources import Share
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import ALIGNED, PERTURBED, REFERENCE, Revision, Variant

# Builds that are made only where they can tell something. A case does not end because one of them fails.
SECOND_OPINIONS = (REFERENCE, ALIGNED, PERTURBED)
SAMPLING = "further samples"  # the phase that the rule's `time_budget` bounds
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
    steps.StopStep: "stopping",
}


class CaseState(Record):
    alone: bool = False  # builds take turns, and have the device to themselves
    base: Literal["unknown", "present", "absent"] = "unknown"
    base_problem: str = ""  # why the base revision could not run the case
    base_doubt: str = ""  # why what the base revision ran may not be its own work
    live: tuple[Build, ...] = ()
    pending: tuple[Build, ...] = ()  # those of the live builds that have not settled yet
    abandoned: bool = False  # a step failed, and the live builds must be stopped
    fatal: Failed | None = None
    built: dict[Variant, protocol.Built] = field(default_factory=dict)
    borrowed: Literal["untried", "recorded", "failed"] = "untried"  # a reference from the eager build itself
    drawn: frozenset[Variant] = frozenset()
    compared: protocol.Compare | None = None  # the request that gave `comparison`
    comparison: Comparison | None = None
    base_recorded: frozenset[Variant] = frozenset()  # the base revision's builds that were asked to record values
    base_comparison: Comparison | None = None  # its compiled values beside its eager ones
    counted: dict[Variant, Measurement] = field(default_factory=dict)
    divided: bool = False  # `Divide` was tried
    unavailable: dict[Variant, str] = field(default_factory=dict)  # second opinions that failed, and why
    timed: frozenset[Build] = frozenset()
    samples: dict[int, Sample] = field(default_factory=dict)
    goal: Goal = Goal()
    broken: tuple[Missing, ...] = ()  # checks that are lost to a fault of the gate's own
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    def is_broken(self, checks: frozenset[str]) -> bool:
        return any(missing.check in checks for missing in self.broken)


def _broken(state: CaseState, checks: frozenset[str], reason: str) -> CaseState:
    lost = (Missing(check=check, reason=reason, blind=True) for check in sorted(checks))
    return dataclasses.replace(state, broken=(*state.broken, *lost))


def _start_over(state: CaseState) -> CaseState:
    """Forget all that was measured, since it was measured under other conditions than what follows."""
    return CaseState(
        alone=state.alone,
        base=state.base,
        base_problem=state.base_problem,
        live=state.live,
        abandoned=bool(state.live),
        seconds=state.seconds,
    )


def _after_failed_opinion(state: CaseState, failed: Failed) -> CaseState:
    """The other live builds go on. For want of memory it is tried again alone, and then the case is an error:
    a verdict without it would depend on what else was on the device."""
    variant, others = failed.variant, [build for build in state.live if build.variant != failed.variant]
    state = dataclasses.replace(
        state,
        built={each: built for each, built in state.built.items() if each != variant},
        pending=tuple(build for build in state.pending if build.variant != variant),
        abandoned=not others,
    )
    if failed.refusal.kind == "resources" and not state.alone:
        return dataclasses.replace(state, alone=True)
    if failed.refusal.kind == "resources" and variant == REFERENCE:
        return dataclasses.replace(state, fatal=failed)
    return dataclasses.replace(state, unavailable=state.unavailable | {variant: failed.refusal.message})


def _after_failure(case_config: CaseConfig, state: CaseState, step: Step, failed: Failed) -> CaseState:
    kind, variant = failed.refusal.kind, failed.variant
    if isinstance(step, steps.BorrowReferenceStep):
        return dataclasses.replace(state, borrowed="failed")
    if isinstance(step, steps.AttributeCostStep):  # no verdict needs the shares
        return dataclasses.replace(state, divided=True)
    # Ranks are out of step once one of them has left its passes, so they can go on only after a comparison.
    survived = (
        (steps.CompareStep,)
        if case_config.spec.processes > 1
        else (steps.SampleRandomStep, steps.CompareStep, steps.TimeStep)
    )
    if kind == "gate" and isinstance(step, survived):
        return _broken(
            state,
            case_config.timed if isinstance(step, steps.TimeStep) else case_config.recorded,
            failed.refusal.message,
        )
    if variant in SECOND_OPINIONS:
        return _after_failed_opinion(state, failed)
    state = dataclasses.replace(state, abandoned=bool(state.live))
    if kind == "resources" and not state.alone:
        return _start_over(dataclasses.replace(state, alone=True))
    if isinstance(step, steps.FindBaseStep):
        return dataclasses.replace(state, base="absent", base_problem=failed.refusal.message)
    if variant.revision is Revision.BASE and kind in ("raised", "skip", "declaration", "parted"):
        return _start_over(dataclasses.replace(state, base="absent", base_problem=failed.refusal.message))
    return dataclasses.replace(state, fatal=failed)


def _after_building(case_config: CaseConfig, state: CaseState, replies: dict[Build, protocol.Built]) -> CaseState:
    state = dataclasses.replace(state, pending=tuple(build for build in state.pending if build not in replies))
    if doubts := [built.doubt for built in replies.values() if built.doubt]:
        state = dataclasses.replace(state, base_doubt=state.base_doubt or doubts[0])
    first = {build.variant: built for build, built in replies.items() if build.sample == 0}
    for variant, built in first.items():
        if built.recording_problem and variant in SECOND_OPINIONS:
            return dataclasses.replace(state, unavailable=state.unavailable | {variant: built.recording_problem})
        if built.recording_problem and not state.is_broken(case_config.recorded):
            state = _broken(state, case_config.recorded, built.recording_problem)
    # A reference of its own replaces a borrowed one under the same name, so the values must be compared again.
    compared = None if REFERENCE in first else state.compared
    return dataclasses.replace(state, built=state.built | first, compared=compared)


def _after_timing(state: CaseState, step: steps.TimeStep, sample: Sample) -> CaseState:
    (number,) = {build.sample for build in step.builds.values()}
    if number in state.samples:
        sample = state.samples[number].followed_by(sample)
    timed = state.timed.union(step.builds.values())
    return dataclasses.replace(state, timed=timed, samples=state.samples | {number: sample})


def _phase(state: CaseState, step: Step) -> str:
    if any(build.sample for build in state.live):
        # The base's first build may compile from nothing, which says little of what further samples cost.
        of_base = {build for build in (*state.live, *state.timed) if build.variant.revision is Revision.BASE}
        return "the first pair" if of_base and of_base.issubset(state.live) else SAMPLING
    if state.live and state.live[0].variant in SECOND_OPINIONS:
        return state.live[0].variant.label
    return _PHASES[type(step)]


def learn(case_config: CaseConfig, state: CaseState, step: Step, outcome: StepOutcome, seconds: float) -> CaseState:
    """`seconds` is how long the step took, without waiting for its turn."""
    if isinstance(step, steps.StartStep):
        builds = tuple(order.build for order in step.orders)
        state = dataclasses.replace(state, live=state.live + builds, pending=state.pending + builds, goal=step.goal)
        recording = {order.build.variant for order in step.orders if order.recorded}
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
            counted = {build.variant: found for build, found in cast(dict[Build, Measurement], outcome).items()}
            return dataclasses.replace(state, counted=state.counted | counted)
        case steps.AttributeCostStep():
            found = dataclasses.replace(state.counted[step.by.variant], shares=cast(tuple[Share, ...], outcome))
            return dataclasses.replace(state, counted=state.counted | {step.by.variant: found}, divided=True)
        case steps.StopStep():
            return dataclasses.replace(state, live=(), pending=(), abandoned=False)
