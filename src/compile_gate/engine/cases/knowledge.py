"""What is known about a case so far, and what each step's outcome adds to it. Pure."""

import dataclasses
from dataclasses import field
from typing import Literal, cast

from compile_gate.engine.cases import steps
from compile_gate.engine.cases.brief import Brief
from compile_gate.engine.cases.steps import Build, Failed, Goal, Outcome, Step
from compile_gate.engine.timing.samples import Sample
from compile_gate.records import protocol
from compile_gate.records.measurement import Measurement, Missing
from compile_gate.records.record import Record
from compile_gate.records.sources import Share
from compile_gate.records.values import Comparison
from compile_gate.records.variants import ALIGNED, PERTURBED, REFERENCE, Revision, Variant

# Builds that are made only where they can tell something. A case does not end because one of them fails.
SECOND_OPINIONS = (REFERENCE, ALIGNED, PERTURBED)
SAMPLING = "further samples"  # the phase that the rule's `time_budget` bounds
_PHASES = {
    steps.FindBase: "finding the base",
    steps.Start: "building",
    steps.Await: "building",
    steps.BorrowReference: "reference",
    steps.Draw: "drawing",
    steps.Compare: "comparing",
    steps.Time: "timing",
    steps.Count: "counting",
    steps.Divide: "dividing",
    steps.Stop: "stopping",
}


class Known(Record):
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


def _broken(known: Known, checks: frozenset[str], reason: str) -> Known:
    lost = (Missing(check=check, reason=reason, blind=True) for check in sorted(checks))
    return dataclasses.replace(known, broken=(*known.broken, *lost))


def _start_over(known: Known) -> Known:
    """Forget all that was measured, since it was measured under other conditions than what follows."""
    return Known(
        alone=known.alone,
        base=known.base,
        base_problem=known.base_problem,
        live=known.live,
        abandoned=bool(known.live),
        seconds=known.seconds,
    )


def _after_failed_opinion(known: Known, failed: Failed) -> Known:
    """The other live builds go on. For want of memory it is tried again alone, and then the case is an error:
    a verdict without it would depend on what else was on the device."""
    variant, others = failed.variant, [build for build in known.live if build.variant != failed.variant]
    known = dataclasses.replace(
        known,
        built={each: built for each, built in known.built.items() if each != variant},
        pending=tuple(build for build in known.pending if build.variant != variant),
        abandoned=not others,
    )
    if failed.refusal.kind == "resources" and not known.alone:
        return dataclasses.replace(known, alone=True)
    if failed.refusal.kind == "resources" and variant == REFERENCE:
        return dataclasses.replace(known, fatal=failed)
    return dataclasses.replace(known, unavailable=known.unavailable | {variant: failed.refusal.message})


def _after_failure(brief: Brief, known: Known, step: Step, failed: Failed) -> Known:
    kind, variant = failed.refusal.kind, failed.variant
    if isinstance(step, steps.BorrowReference):
        return dataclasses.replace(known, borrowed="failed")
    if isinstance(step, steps.Divide):  # no verdict needs the shares
        return dataclasses.replace(known, divided=True)
    # Ranks are out of step once one of them has left its passes, so they can go on only after a comparison.
    survived = (steps.Compare,) if brief.spec.processes > 1 else (steps.Draw, steps.Compare, steps.Time)
    if kind == "gate" and isinstance(step, survived):
        return _broken(known, brief.timed if isinstance(step, steps.Time) else brief.recorded, failed.refusal.message)
    if variant in SECOND_OPINIONS:
        return _after_failed_opinion(known, failed)
    known = dataclasses.replace(known, abandoned=bool(known.live))
    if kind == "resources" and not known.alone:
        return _start_over(dataclasses.replace(known, alone=True))
    if isinstance(step, steps.FindBase):
        return dataclasses.replace(known, base="absent", base_problem=failed.refusal.message)
    if variant.revision is Revision.BASE and kind in ("raised", "skip", "declaration", "parted"):
        return _start_over(dataclasses.replace(known, base="absent", base_problem=failed.refusal.message))
    return dataclasses.replace(known, fatal=failed)


def _after_building(brief: Brief, known: Known, replies: dict[Build, protocol.Built]) -> Known:
    known = dataclasses.replace(known, pending=tuple(build for build in known.pending if build not in replies))
    if doubts := [built.doubt for built in replies.values() if built.doubt]:
        known = dataclasses.replace(known, base_doubt=known.base_doubt or doubts[0])
    first = {build.variant: built for build, built in replies.items() if build.sample == 0}
    for variant, built in first.items():
        if built.recording_problem and variant in SECOND_OPINIONS:
            return dataclasses.replace(known, unavailable=known.unavailable | {variant: built.recording_problem})
        if built.recording_problem and not known.is_broken(brief.recorded):
            known = _broken(known, brief.recorded, built.recording_problem)
    # A reference of its own replaces a borrowed one under the same name, so the values must be compared again.
    compared = None if REFERENCE in first else known.compared
    return dataclasses.replace(known, built=known.built | first, compared=compared)


def _after_timing(known: Known, step: steps.Time, sample: Sample) -> Known:
    (number,) = {build.sample for build in step.builds.values()}
    if number in known.samples:
        sample = known.samples[number].followed_by(sample)
    timed = known.timed.union(step.builds.values())
    return dataclasses.replace(known, timed=timed, samples=known.samples | {number: sample})


def _phase(known: Known, step: Step) -> str:
    if any(build.sample for build in known.live):
        # The base's first build may compile from nothing, which says little of what further samples cost.
        of_base = {build for build in (*known.live, *known.timed) if build.variant.revision is Revision.BASE}
        return "the first pair" if of_base and of_base.issubset(known.live) else SAMPLING
    if known.live and known.live[0].variant in SECOND_OPINIONS:
        return known.live[0].variant.label
    return _PHASES[type(step)]


def learn(brief: Brief, known: Known, step: Step, outcome: Outcome, seconds: float) -> Known:
    """`seconds` is how long the step took, without waiting for its turn."""
    if isinstance(step, steps.Start):
        builds = tuple(order.build for order in step.orders)
        known = dataclasses.replace(known, live=known.live + builds, pending=known.pending + builds, goal=step.goal)
        recording = {order.build.variant for order in step.orders if order.recorded}
        of_the_base = {variant for variant in recording if variant.revision is Revision.BASE}
        known = dataclasses.replace(known, base_recorded=known.base_recorded | of_the_base)
    phase = _phase(known, step)
    known = dataclasses.replace(known, seconds=known.seconds | {phase: known.seconds.get(phase, 0.0) + seconds})
    if isinstance(outcome, Failed):
        return _after_failure(brief, known, step, outcome)
    match step:
        case steps.FindBase():
            return dataclasses.replace(known, base="present" if outcome else "absent")
        case steps.Start():
            return known
        case steps.Await():
            return _after_building(brief, known, cast(dict[Build, protocol.Built], outcome))
        case steps.BorrowReference():
            return dataclasses.replace(known, borrowed="recorded")
        case steps.Draw():
            return dataclasses.replace(known, drawn=known.drawn.union(build.variant for build in step.builds))
        case steps.Compare() if step.request.subject.revision is Revision.BASE:
            return dataclasses.replace(known, base_comparison=cast(Comparison, outcome))
        case steps.Compare():
            return dataclasses.replace(known, compared=step.request, comparison=cast(Comparison, outcome))
        case steps.Time():
            return _after_timing(known, step, cast(Sample, outcome))
        case steps.Count():
            counted = {build.variant: found for build, found in cast(dict[Build, Measurement], outcome).items()}
            return dataclasses.replace(known, counted=known.counted | counted)
        case steps.Divide():
            found = dataclasses.replace(known.counted[step.by.variant], shares=cast(tuple[Share, ...], outcome))
            return dataclasses.replace(known, counted=known.counted | {step.by.variant: found}, divided=True)
        case steps.Stop():
            return dataclasses.replace(known, live=(), pending=(), abandoned=False)
