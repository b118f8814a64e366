"""What is known about a case so far, and what each step's outcome adds to it. Pure."""

import dataclasses
from dataclasses import field
from typing import Literal, cast

from compile_gate.engine.cases import steps
from compile_gate.engine.cases.brief import Brief
from compile_gate.engine.cases.steps import Build, Failed, Goal, Outcome, Step
from compile_gate.engine.timing.sampling import Sample
from compile_gate.records import protocol
from compile_gate.records.measurement import Measurement, Missing
from compile_gate.records.record import Record
from compile_gate.records.values import Comparison
from compile_gate.records.variants import ALIGNED, REFERENCE, Revision, Variant

# Builds that are made only where they can tell something. A case does not end because one of them fails.
SECOND_OPINIONS = (REFERENCE, ALIGNED)


class Known(Record):
    alone: bool = False  # builds take turns, and have the device to themselves
    base: Literal["unknown", "present", "absent"] = "unknown"
    base_problem: str = ""  # why the base revision could not run the case
    live: tuple[Build, ...] = ()
    abandoned: bool = False  # a step failed, and the live builds must be stopped
    fatal: Failed | None = None
    built: dict[Variant, protocol.Built] = field(default_factory=dict)
    drawn: frozenset[Variant] = frozenset()
    compared: protocol.Compare | None = None  # the request that gave `comparison`
    comparison: Comparison | None = None
    counted: dict[Variant, Measurement] = field(default_factory=dict)
    unavailable: dict[Variant, str] = field(default_factory=dict)  # second opinions that failed, and why
    timed: frozenset[Build] = frozenset()
    samples: dict[int, Sample] = field(default_factory=dict)
    goal: Goal = Goal()
    sampling_s: float = 0.0  # spent on samples after the first, which the rule's `time_budget` bounds
    broken: tuple[Missing, ...] = ()  # checks that are lost to a fault of the gate's own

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
        sampling_s=known.sampling_s,
    )


def _after_failure(brief: Brief, known: Known, step: Step, failed: Failed) -> Known:
    kind, variant = failed.refusal.kind, failed.variant
    if kind == "gate" and isinstance(step, (steps.Draw, steps.Compare, steps.Time)):
        return _broken(known, brief.timed if isinstance(step, steps.Time) else brief.recorded, failed.refusal.message)
    known = dataclasses.replace(known, abandoned=bool(known.live))
    if variant in SECOND_OPINIONS:
        known = dataclasses.replace(known, built={each: b for each, b in known.built.items() if each != variant})
    if kind == "resources" and not known.alone:
        known = dataclasses.replace(known, alone=True)
        return known if variant in SECOND_OPINIONS else _start_over(known)
    if variant in SECOND_OPINIONS:
        return dataclasses.replace(known, unavailable=known.unavailable | {variant: failed.refusal.message})
    if isinstance(step, steps.FindBase):
        return dataclasses.replace(known, base="absent", base_problem=failed.refusal.message)
    if variant.revision is Revision.BASE and kind in ("raised", "skip", "declaration"):
        return _start_over(dataclasses.replace(known, base="absent", base_problem=failed.refusal.message))
    return dataclasses.replace(known, fatal=failed)


def _after_start(brief: Brief, known: Known, replies: dict[Build, protocol.Built]) -> Known:
    first = {build.variant: built for build, built in replies.items() if build.sample == 0}
    for variant, built in first.items():
        if built.recording_problem and variant in SECOND_OPINIONS:
            return dataclasses.replace(known, unavailable=known.unavailable | {variant: built.recording_problem})
        if built.recording_problem and not known.is_broken(brief.recorded):
            known = _broken(known, brief.recorded, built.recording_problem)
    return dataclasses.replace(known, built=known.built | first)


def _after_timing(known: Known, step: steps.Time, sample: Sample) -> Known:
    (number,) = {build.sample for build in step.builds.values()}
    if number in known.samples:
        sample = known.samples[number].followed_by(sample)
    timed = known.timed.union(step.builds.values())
    return dataclasses.replace(known, timed=timed, samples=known.samples | {number: sample})


def learn(brief: Brief, known: Known, step: Step, outcome: Outcome, seconds: float) -> Known:
    """`seconds` is how long the step took, without waiting for its turn."""
    if isinstance(step, steps.Start):
        known = dataclasses.replace(known, live=tuple(order.build for order in step.orders), goal=step.goal)
    if any(build.sample for build in known.live):
        known = dataclasses.replace(known, sampling_s=known.sampling_s + seconds)
    if isinstance(outcome, Failed):
        return _after_failure(brief, known, step, outcome)
    match step:
        case steps.FindBase():
            return dataclasses.replace(known, base="present" if outcome else "absent")
        case steps.Start():
            return _after_start(brief, known, cast(dict[Build, protocol.Built], outcome))
        case steps.Draw():
            return dataclasses.replace(known, drawn=known.drawn.union(build.variant for build in step.builds))
        case steps.Compare():
            return dataclasses.replace(known, compared=step.request, comparison=cast(Comparison, outcome))
        case steps.Time():
            return _after_timing(known, step, cast(Sample, outcome))
        case steps.Count():
            counted = {build.variant: found for build, found in cast(dict[Build, Measurement], outcome).items()}
            return dataclasses.replace(known, counted=known.counted | counted)
        case steps.Stop():
            return dataclasses.replace(known, live=(), abandoned=False)
