"""The life of a case as one pure function: from what is known to the next step."""

from collections.abc import Callable, Sequence

from compile_gate.engine.cases import conclusion, steps
from compile_gate.engine.cases.brief import Brief, of_base
from compile_gate.engine.cases.knowledge import SECOND_OPINIONS, Known, learn
from compile_gate.engine.cases.steps import Build, Done, Goal, Order, Outcome, Step
from compile_gate.judge import arbiter
from compile_gate.judge.evidence import More
from compile_gate.records import protocol
from compile_gate.records.results import CaseResult
from compile_gate.records.variants import ALIGNED, EAGER, REFERENCE, Variant


def _compares_values(brief: Brief, known: Known) -> bool:
    return bool(brief.recorded) and not known.is_broken(brief.recorded)


def _is_random(brief: Brief, known: Known) -> bool:
    return brief.subject != EAGER and EAGER in known.built and known.built[EAGER].random


def _first_builds(brief: Brief, known: Known) -> tuple[Variant, ...]:
    against = brief.pairing == "against" and known.base == "present"
    return (*brief.builds, *(brief.base_builds if against else ()))


def _on_values(brief: Brief, known: Known, first: Sequence[Build]) -> Step | None:
    if not first or not _compares_values(brief, known):
        return None
    undrawn = tuple(build for build in first if build.variant in brief.builds and build.variant not in known.drawn)
    if undrawn and _is_random(brief, known):
        return steps.Draw(builds=undrawn)
    request = protocol.Compare(
        subject=brief.subject,
        eager=EAGER,
        tolerances=brief.tolerances,
        reference=REFERENCE if REFERENCE in known.built else None,
        aligned=ALIGNED if ALIGNED in known.built else None,
    )
    if brief.subject in known.built and request != known.compared:
        return steps.Compare(by=first[0], request=request)
    return None


def _on_times(brief: Brief, known: Known) -> Step | None:
    if not brief.timed or known.is_broken(brief.timed):
        return None
    untimed = [build for build in known.live if build.variant in brief.timed_as and build not in known.timed]
    together = {brief.timed_as[build.variant]: build for build in untimed if build.sample == untimed[0].sample}
    return steps.Time(builds=together, tolerance=brief.rules.latency.tolerance) if together else None


def _with_live_builds(brief: Brief, known: Known) -> Step:
    """Compare, time, count and stop, in that order, as far as each is still needed."""
    if known.abandoned:
        return steps.Stop()
    first = [build for build in known.live if build.sample == 0]
    if step := _on_values(brief, known, first) or _on_times(brief, known):
        return step
    uncounted = tuple(b for b in first if b.variant not in SECOND_OPINIONS and b.variant not in known.counted)
    return steps.Count(builds=uncounted) if uncounted else steps.Stop()


def _start(known: Known, orders: Sequence[Order], goal: Goal | None = None) -> steps.Start:
    return steps.Start(orders=tuple(orders[:1] if known.alone else orders), alone=known.alone, goal=goal or known.goal)


def _second_opinion(brief: Brief, known: Known) -> Variant | None:
    if known.comparison is None or not _compares_values(brief, known):
        return None
    untried = {variant for variant in SECOND_OPINIONS if variant not in known.built | known.unavailable}
    if REFERENCE in untried and arbiter.wants_reference(known.comparison, brief.rules):
        return REFERENCE
    return ALIGNED if ALIGNED in untried and _is_random(brief, known) and "randomness" in brief.recorded else None


def _toward(brief: Brief, known: Known, goal: Goal) -> steps.Start | None:
    """The next builds to time. A sample that was begun is finished even if the time budget is spent."""
    if not known.samples or known.is_broken(brief.timed):
        return None
    variants = (*brief.builds, *([of_base(brief.subject)] if goal.paired else ()))

    def untimed(number: int) -> list[Order]:
        # Builds that take turns change their order from sample to sample, so that a drift favours neither.
        builds = (Build(variant=each, sample=number) for each in variants[:: -1 if known.alone and number % 2 else 1])
        return [Order(build=build) for build in builds if build not in known.timed]

    have = len(known.samples)
    if have > 1 and goal == known.goal and (begun := untimed(have - 1)):
        return _start(known, begun, goal)
    if have >= goal.samples or conclusion.time_is_spent(brief, known):
        return None
    footprint = max(built.footprint_bytes for built in known.built.values())
    at_once = max(1, min(brief.room.builds, brief.room.memory_bytes // max(1, footprint)) // len(variants))
    numbers = range(have, min(goal.samples, have + at_once))
    return _start(known, [order for number in numbers for order in untimed(number)], goal)


def _wanted_processes(brief: Brief, result: CaseResult, asked: More | None) -> More | None:
    """What the judge asks for; and for a case that may be accepted, all that a baseline needs."""
    timing = result.measurement.timing if result.measurement else None
    if timing is None or result.wrong:
        return None
    may_be_accepted = (
        brief.refreshing
        or result.new
        or result.verdict == "fail"
        or any(finding.acceptable for finding in result.findings)
        or any(figure.status == "better" and figure.check == "latency" for figure in result.figures)
    )
    if asked is None and may_be_accepted and timing.processes < brief.rules.latency.processes:
        return More(processes=brief.rules.latency.processes, paired=bool(timing.base))
    return asked


def _after_judging(brief: Brief, known: Known) -> Step | Done:
    result, asked = conclusion.judged(brief, known)
    more = _wanted_processes(brief, result, asked)
    if more is None or result.measurement is None or (timing := result.measurement.timing) is None:
        return Done(result=result)
    paired = more.paired or bool(timing.base)
    if paired and known.base == "unknown":
        return steps.FindBase()
    lacking = more.processes - (len(timing.base_ratios) if more.paired else timing.processes)
    return _toward(brief, known, Goal(samples=len(known.samples) + lacking, paired=paired)) or Done(result=result)


def next_step(brief: Brief, known: Known) -> Step | Done:
    if known.live:
        return _with_live_builds(brief, known)
    if known.fatal:
        return Done(result=conclusion.unmeasured(brief, known, known.fatal))
    if brief.pairing == "against" and known.base == "unknown":
        return steps.FindBase()
    if waiting := [variant for variant in _first_builds(brief, known) if variant not in known.counted]:
        recorded = {variant: brief.recorded if variant in brief.builds else frozenset() for variant in waiting}
        orders = [Order(build=Build(variant=v), recorded=recorded[v], readings=brief.readings(v)) for v in waiting]
        return _start(known, orders)
    if opinion := _second_opinion(brief, known):
        return _start(known, [Order(build=Build(variant=opinion), recorded=brief.recorded)])
    # Times are judged only when a goal is reached, because each look at them is a chance for a false alarm.
    return _toward(brief, known, known.goal) or _after_judging(brief, known)


def run_case(brief: Brief, execute: Callable[[Step], tuple[Outcome, float]]) -> CaseResult:
    """Follow the plan to its end. `execute` does a step, and returns its outcome and the seconds that it took."""
    known = Known(alone=brief.spec.exclusive)
    while not isinstance(step := next_step(brief, known), Done):
        known = learn(brief, known, step, *execute(step))
    return step.result
