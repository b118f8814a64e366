"""The life of a case as one pure function: from what is known to the next step."""

import dataclasses
from collections.abc import Callable, Sequence

from compile_gate.engine.cases import conclusion, steps
from compile_gate.engine.cases.brief import Brief, of_base
from compile_gate.engine.cases.builds import RECORDED_PASSES
from compile_gate.engine.cases.knowledge import SECOND_OPINIONS, Known, learn
from compile_gate.engine.cases.steps import Build, Done, Goal, Order, Outcome, Step
from compile_gate.engine.workers.admission import Need
from compile_gate.judge import arbiter, distances
from compile_gate.judge.evidence import More
from compile_gate.records import protocol
from compile_gate.records.checks import Rules
from compile_gate.records.measurement import by_rank
from compile_gate.records.results import CaseResult
from compile_gate.records.values import Comparison
from compile_gate.records.variants import ALIGNED, COMPILED, EAGER, PERTURBED, REFERENCE, Variant

# If a build takes no more than this share of the device, second opinions are made beside the subject, and not after.
_SMALL_SHARE = 0.125
# A near tie falls the other way in only some of the passes with perturbed rounding.
_PERTURBED_PASSES = 6


def _compares_values(brief: Brief, known: Known) -> bool:
    return bool(brief.recorded) and not known.is_broken(brief.recorded)


def _on_any_rank(holds: Callable[[Comparison, Rules], bool], brief: Brief, comparison: Comparison) -> bool:
    return any(holds(each, brief.rules) for each in by_rank(comparison))


def _is_random(brief: Brief, known: Known) -> bool:
    return brief.subject != EAGER and EAGER in known.built and known.built[EAGER].random


def _first_builds(brief: Brief, known: Known) -> tuple[Variant, ...]:
    against = brief.pairing == "against" and known.base == "present"
    return (*brief.builds, *(brief.base_builds if against else ()))


def _footprint(brief: Brief, known: Known) -> int | None:
    """What one build takes: as measured, or else as expected."""
    measured = (built.footprint_bytes for variant, built in known.built.items() if variant not in SECOND_OPINIONS)
    return max(measured, default=brief.footprint_bytes)


def _takes_turns(brief: Brief, known: Known, builds: int) -> bool:
    """Whether this many builds cannot live at once."""
    return known.alone or (builds > 1 and builds * (_footprint(brief, known) or 0) > brief.room.device_bytes)


def _start(brief: Brief, known: Known, orders: Sequence[Order], goal: Goal | None = None) -> steps.Start:
    footprint = _footprint(brief, known)
    need = Need(size_bytes=footprint and footprint * (len(known.live) + len(orders)), alone=known.alone)
    return steps.Start(orders=tuple(orders), need=need, goal=goal or known.goal)


def _start_first_builds(brief: Brief, known: Known) -> steps.Start | None:
    """All at once if they are known to fit. Otherwise the first goes ahead, and shows how much memory one takes."""
    first = _first_builds(brief, known)
    waiting = [each for each in first if each not in known.counted and Build(variant=each) not in known.live]
    # Only a case whose size was unknown may ask for more memory while it holds some, so that none waits in a circle.
    may_grow = not known.live or brief.footprint_bytes is None
    if _footprint(brief, known) is None or _takes_turns(brief, known, len(first)) or not may_grow:
        waiting = [] if known.live else waiting[:1]
    recorded = {variant: brief.recorded if variant in brief.builds else frozenset() for variant in waiting}
    # Two compiles that run at once would each tune for themselves, and the pair would then differ by their luck.
    after = {of_base(COMPILED): Build(variant=COMPILED)} if brief.is_tuned else {}
    orders = [
        Order(build=Build(variant=each), recorded=recorded[each], readings=brief.readings(each), after=after.get(each))
        for each in waiting
    ]
    return _start(brief, known, orders) if orders else None


def _reference_draws(brief: Brief, known: Known) -> bool:
    """In half precision, rounding can move the mean of a random value, and in eager more than when compiled."""
    return _is_random(brief, known) and known.built[EAGER].half_precision and "randomness" in brief.recorded


def _order_opinion(brief: Brief, known: Known, variant: Variant) -> Order:
    eager = known.built[EAGER]
    passes = 1 if variant == ALIGNED or eager.repeats else RECORDED_PASSES
    if variant == PERTURBED:
        passes = _PERTURBED_PASSES
    return Order(
        build=Build(variant=variant),
        recorded=brief.recorded,
        passes=passes,
        half_precision=eager.half_precision,
        draws=variant == REFERENCE and _reference_draws(brief, known),
    )


def _is_untried(known: Known, variant: Variant) -> bool:
    return variant not in known.built | known.unavailable and Build(variant=variant) not in known.live


def _wants_aligned(brief: Brief, known: Known) -> bool:
    return _is_untried(known, ALIGNED) and _is_random(brief, known) and "randomness" in brief.recorded


def _wants_to_borrow(brief: Brief, known: Known) -> bool:
    """A model in half precision needs a reference as a rule, so it gets one while the compiled build is not ready."""
    eager = known.built.get(EAGER)
    if not eager or not eager.repeats or not eager.stateless or known.borrowed != "untried" or brief.subject == EAGER:
        return False
    if brief.spec.processes > 1:  # a rank that cannot record it would take the eager build down
        return False
    if known.comparison:
        return _on_any_rank(arbiter.wants_reference, brief, known.comparison)
    tolerance = brief.tolerances.get("numerics")
    return eager.half_precision and not eager.random and tolerance is not None and not tolerance.stated


def _beside_the_builds(brief: Brief, known: Known) -> Step | None:
    """Work on values that need not wait for the builds that are still compiling."""
    settled = [build for build in known.live if build.sample == 0 and build not in known.pending]
    is_small = _SMALL_SHARE * brief.room.device_bytes >= (_footprint(brief, known) or 0)
    opinions = [ALIGNED] if _wants_aligned(brief, known) else []
    opinions += [REFERENCE] if _is_untried(known, REFERENCE) and _reference_draws(brief, known) else []
    if settled and is_small and not known.alone and opinions:
        orders = tuple(_order_opinion(brief, known, opinion) for opinion in opinions)
        return steps.Start(orders=orders, need=None, goal=known.goal)
    if Build(variant=EAGER) in settled and _wants_to_borrow(brief, known):
        return steps.BorrowReference(by=Build(variant=EAGER))
    undrawn = tuple(build for build in settled if build.variant in brief.builds and build.variant not in known.drawn)
    return steps.Draw(builds=undrawn) if undrawn and _is_random(brief, known) else None


def _compare(brief: Brief, known: Known) -> steps.Compare | None:
    request = protocol.Compare(
        subject=brief.subject,
        eager=EAGER,
        tolerances=brief.tolerances,
        reference=REFERENCE if REFERENCE in known.built or known.borrowed == "recorded" else None,
        aligned=ALIGNED if ALIGNED in known.built else None,
        perturbed=PERTURBED if PERTURBED in known.built else None,
    )
    is_due = brief.subject in known.built and request != known.compared and known.live[0].sample == 0
    return steps.Compare(by=known.live[0], request=request) if is_due else None


def _record_in_base(brief: Brief, known: Known) -> steps.Start | None:
    """Under `--against`, only the base's own values show whether a far distance from eager is new."""
    if brief.pairing != "against" or known.base != "present" or known.comparison is None:
        return None
    if not _compares_values(brief, known) or not _on_any_rank(distances.could_fail, brief, known.comparison):
        return None
    for variant in map(of_base, brief.builds):  # one after the other, so that they fit wherever one does
        if variant not in known.base_recorded:
            return _start(brief, known, [Order(build=Build(variant=variant), recorded=brief.recorded)])
    return None


def _compare_in_base(brief: Brief, known: Known) -> steps.Compare | None:
    subject = of_base(brief.subject)
    if subject not in known.base_recorded or known.base_comparison:
        return None
    request = protocol.Compare(subject=subject, eager=of_base(EAGER), tolerances=brief.tolerances)
    return steps.Compare(by=known.live[0], request=request)


def _on_times(brief: Brief, known: Known) -> Step | None:
    if not brief.timed or known.is_broken(brief.timed):
        return None
    untimed = [build for build in known.live if build.variant in brief.timed_as and build not in known.timed]
    together = {brief.timed_as[build.variant]: build for build in untimed if build.sample == untimed[0].sample}
    return steps.Time(builds=together, tolerance=brief.rules.latency.tolerance) if together else None


def _divide(brief: Brief, known: Known) -> steps.Divide | None:
    """The shares say where a cost grew, and go into a new baseline. A case in which nothing moved needs neither."""
    subject = Build(variant=brief.subject)
    if not brief.defers_shares or known.divided or subject not in known.live:
        return None
    result, asked = conclusion.judged(brief, known)
    moved = any(figure.status not in ("unchanged", "new") for figure in result.figures)
    is_needed = moved or asked or any(finding.acceptable for finding in result.findings)
    return steps.Divide(by=subject, quietly=bool(known.samples)) if is_needed else None


def _with_live_builds(brief: Brief, known: Known) -> Step:
    """Wait, compare, time, count, divide and stop, in that order, as far as each is still needed."""
    compares = _compares_values(brief, known)
    if compares and (step := _beside_the_builds(brief, known)):
        return step
    if known.pending:  # the first builds one by one, since each that settles may make other work possible
        return steps.Await(builds=known.pending if known.pending[0].sample else known.pending[:1])
    if compares and (step := _compare(brief, known) or _compare_in_base(brief, known)):
        return step
    if step := _on_times(brief, known):
        return step
    first = (build for build in known.live if build.sample == 0 and build.variant not in SECOND_OPINIONS)
    uncounted = tuple(build for build in first if build.variant not in known.counted)
    return steps.Count(builds=uncounted) if uncounted else _divide(brief, known) or steps.Stop()


def _second_opinion(brief: Brief, known: Known) -> Variant | None:
    if known.comparison is None or not _compares_values(brief, known):
        return None
    # A borrowed reference may have used caches that eager filled in its own precision, so it can only acquit.
    doubted = known.borrowed == "recorded" and _on_any_rank(arbiter.convicted_by_reference, brief, known.comparison)
    skewed = _reference_draws(brief, known) and _on_any_rank(arbiter.differs_at_random, brief, known.comparison)
    wanted = _on_any_rank(arbiter.wants_reference, brief, known.comparison)
    if _is_untried(known, REFERENCE) and (doubted or skewed or wanted):
        return REFERENCE
    if _is_untried(known, PERTURBED) and _on_any_rank(distances.wants_perturbation, brief, known.comparison):
        return PERTURBED
    return ALIGNED if _wants_aligned(brief, known) else None


def _toward(brief: Brief, known: Known, goal: Goal) -> steps.Start | None:
    """The next builds to time. A sample that was begun is finished even if the time budget is spent."""
    if not known.samples or known.is_broken(brief.timed):
        return None
    variants = (*brief.builds, *([of_base(brief.subject)] if goal.paired else ()))

    turns = _takes_turns(brief, known, len(variants))

    def untimed(number: int) -> list[Order]:
        # Builds that take turns change their order from sample to sample, so that a drift favours neither.
        builds = (Build(variant=each, sample=number) for each in variants[:: -1 if turns and number % 2 else 1])
        return [Order(build=build) for build in builds if build not in known.timed]

    have = len(known.samples)
    orders = untimed(have - 1) if have > 1 and goal == known.goal else []
    if not orders and have < goal.samples and not conclusion.time_is_spent(brief, known):
        builds = min(brief.room.builds, brief.room.share_bytes // (_footprint(brief, known) or 1))
        numbers = range(have, min(goal.samples, have + max(1, builds // len(variants))))
        orders = [order for number in numbers for order in untimed(number)]
    return _start(brief, known, orders[:1] if turns else orders, goal) if orders else None


def _wanted_processes(brief: Brief, result: CaseResult, asked: More | None) -> More | None:
    """What the judge asks for; and for a case that may be accepted, all that a baseline needs."""
    timing = result.measurement.timing if result.measurement else None
    if timing is None or result.wrong or brief.explaining:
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
    paired = more.paired or any("base" in sample.blocks for sample in known.samples.values())
    if paired and known.base == "unknown":
        return steps.FindBase()
    lacking = more.processes - (len(timing.base_ratios) if more.paired else timing.processes)
    return _toward(brief, known, Goal(samples=len(known.samples) + lacking, paired=paired)) or Done(result=result)


def next_step(brief: Brief, known: Known) -> Step | Done:
    if known.abandoned:
        return steps.Stop()
    if known.fatal:
        return Done(result=conclusion.unmeasured(brief, known, known.fatal))
    if brief.pairing == "against" and known.base == "unknown":
        return steps.FindBase()
    if start := _start_first_builds(brief, known):
        return start
    if known.live:
        return _with_live_builds(brief, known)
    if opinion := _second_opinion(brief, known):
        return _start(brief, known, [_order_opinion(brief, known, opinion)])
    if start := _record_in_base(brief, known):
        return start
    # Times are judged only when a goal is reached, because each look at them is a chance for a false alarm.
    return _toward(brief, known, known.goal) or _after_judging(brief, known)


def run_case(brief: Brief, execute: Callable[[Step], tuple[Outcome, float]]) -> CaseResult:
    """Follow the plan to its end. `execute` does a step, and returns its outcome and the seconds that it took."""
    known = Known(alone=brief.spec.exclusive)
    while not isinstance(step := next_step(brief, known), Done):
        known = learn(brief, known, step, *execute(step))
    builds = {variant.label: built.seconds for variant, built in known.built.items()}
    seconds = {phase: round(spent, 2) for phase, spent in known.seconds.items()}
    return dataclasses.replace(step.result, seconds=seconds, build_seconds=builds)
