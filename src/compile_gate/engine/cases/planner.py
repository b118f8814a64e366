"""The life of a case as one pure function: from what is known to the next step."""

import dataclasses
from collections.abc import Callable, Sequence

from compile_gate.checks.shared import distances, rounding
from compile_gate.checks.shared.context import MoreProcesses
from compile_gate.config.checks import Rules
from compile_gate.engine.cases import conclusion, steps
from compile_gate.engine.cases.builds import RECORDED_PASSES
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.case_state import SECOND_OPINIONS, CaseState, learn
from compile_gate.engine.cases.steps import Build, BuildRequest, Done, Goal, Step, StepOutcome
from compile_gate.engine.workers.admission import Need
from compile_gate.schema import protocol
from compile_gate.schema.measurement import by_rank
from compile_gate.schema.results import CaseResult
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import ALIGNED, COMPILED, EAGER, PERTURBED, REFERENCE, Variant

# If a build takes no more than this share of the device, second opinions are made beside the subject, and not after.
_SMALL_SHARE = 0.125
# A near tie falls the other way in only some of the passes with perturbed rounding.
_PERTURBED_PASSES = 6


def _compares_values(case_config: CaseConfig, state: CaseState) -> bool:
    return bool(case_config.recorded) and not state.is_broken(case_config.recorded)


def _on_any_rank(holds: Callable[[Comparison, Rules], bool], case_config: CaseConfig, comparison: Comparison) -> bool:
    return any(holds(each, case_config.rules) for each in by_rank(comparison))


def _is_random(case_config: CaseConfig, state: CaseState) -> bool:
    return case_config.subject != EAGER and EAGER in state.built and state.built[EAGER].random


def _first_builds(case_config: CaseConfig, state: CaseState) -> tuple[Variant, ...]:
    against = case_config.pairing == "against" and state.base == "present"
    return (*case_config.builds, *(case_config.base_builds if against else ()))


def _footprint(case_config: CaseConfig, state: CaseState) -> int | None:
    """What one build takes: as measured, or else as expected."""
    measured = (built.footprint_bytes for variant, built in state.built.items() if variant not in SECOND_OPINIONS)
    return max(measured, default=case_config.footprint_bytes)


def _takes_turns(case_config: CaseConfig, state: CaseState, builds: int) -> bool:
    """Whether this many builds cannot live at once."""
    return state.alone or (
        builds > 1 and builds * (_footprint(case_config, state) or 0) > case_config.room.device_bytes
    )


def _start(
    case_config: CaseConfig, state: CaseState, orders: Sequence[BuildRequest], goal: Goal | None = None
) -> steps.StartStep:
    footprint = _footprint(case_config, state)
    need = Need(size_bytes=footprint and footprint * (len(state.live) + len(orders)), alone=state.alone)
    return steps.StartStep(orders=tuple(orders), need=need, goal=goal or state.goal)


def _start_first_builds(case_config: CaseConfig, state: CaseState) -> steps.StartStep | None:
    """All at once if they are known to fit. Otherwise the first goes ahead, and shows how much memory one takes."""
    first = _first_builds(case_config, state)
    waiting = [each for each in first if each not in state.counted and Build(variant=each) not in state.live]
    # Only a case whose size was unknown may ask for more memory while it holds some, so that none waits in a circle.
    may_grow = not state.live or case_config.footprint_bytes is None
    if _footprint(case_config, state) is None or _takes_turns(case_config, state, len(first)) or not may_grow:
        waiting = [] if state.live else waiting[:1]
    recorded = {variant: case_config.recorded if variant in case_config.builds else frozenset() for variant in waiting}
    # Two compiles that run at once would each tune for themselves, and the pair would then differ by their luck.
    after = {of_base(COMPILED): Build(variant=COMPILED)} if case_config.is_tuned else {}
    orders = [
        BuildRequest(
            build=Build(variant=each),
            recorded=recorded[each],
            readings=case_config.readings(each),
            after=after.get(each),
        )
        for each in waiting
    ]
    return _start(case_config, state, orders) if orders else None


def _reference_draws(case_config: CaseConfig, state: CaseState) -> bool:
    """In half precision, rounding can move the mean of a random value, and in eager more than when compiled."""
    return _is_random(case_config, state) and state.built[EAGER].half_precision and "randomness" in case_config.recorded


def _order_opinion(case_config: CaseConfig, state: CaseState, variant: Variant) -> BuildRequest:
    eager = state.built[EAGER]
    passes = 1 if variant == ALIGNED or eager.repeats else RECORDED_PASSES
    if variant == PERTURBED:
        passes = _PERTURBED_PASSES
    return BuildRequest(
        build=Build(variant=variant),
        recorded=case_config.recorded,
        passes=passes,
        half_precision=eager.half_precision,
        draws=variant == REFERENCE and _reference_draws(case_config, state),
    )


def _is_untried(state: CaseState, variant: Variant) -> bool:
    return variant not in state.built | state.unavailable and Build(variant=variant) not in state.live


def _wants_aligned(case_config: CaseConfig, state: CaseState) -> bool:
    return _is_untried(state, ALIGNED) and _is_random(case_config, state) and "randomness" in case_config.recorded


def _wants_to_borrow(case_config: CaseConfig, state: CaseState) -> bool:
    """A model in half precision needs a reference as a rule, so it gets one while the compiled build is not ready."""
    eager = state.built.get(EAGER)
    if (
        not eager
        or not eager.repeats
        or not eager.stateless
        or state.borrowed != "untried"
        or case_config.subject == EAGER
    ):
        return False
    if case_config.spec.processes > 1:  # a rank that cannot record it would take the eager build down
        return False
    if state.comparison:
        return _on_any_rank(rounding.wants_reference, case_config, state.comparison)
    tolerance = case_config.tolerances.get("numerics")
    return eager.half_precision and not eager.random and tolerance is not None and not tolerance.stated


def _beside_the_builds(case_config: CaseConfig, state: CaseState) -> Step | None:
    """Work on values that need not wait for the builds that are still compiling."""
    settled = [build for build in state.live if build.sample == 0 and build not in state.pending]
    is_small = _SMALL_SHARE * case_config.room.device_bytes >= (_footprint(case_config, state) or 0)
    opinions = [ALIGNED] if _wants_aligned(case_config, state) else []
    opinions += [REFERENCE] if _is_untried(state, REFERENCE) and _reference_draws(case_config, state) else []
    if settled and is_small and not state.alone and opinions:
        orders = tuple(_order_opinion(case_config, state, opinion) for opinion in opinions)
        return steps.StartStep(orders=orders, need=None, goal=state.goal)
    if Build(variant=EAGER) in settled and _wants_to_borrow(case_config, state):
        return steps.BorrowReferenceStep(by=Build(variant=EAGER))
    undrawn = tuple(
        build for build in settled if build.variant in case_config.builds and build.variant not in state.drawn
    )
    return steps.SampleRandomStep(builds=undrawn) if undrawn and _is_random(case_config, state) else None


def _compare(case_config: CaseConfig, state: CaseState) -> steps.CompareStep | None:
    request = protocol.Compare(
        subject=case_config.subject,
        eager=EAGER,
        tolerances=case_config.tolerances,
        reference=REFERENCE if REFERENCE in state.built or state.borrowed == "recorded" else None,
        aligned=ALIGNED if ALIGNED in state.built else None,
        perturbed=PERTURBED if PERTURBED in state.built else None,
    )
    is_due = case_config.subject in state.built and request != state.compared and state.live[0].sample == 0
    return steps.CompareStep(by=state.live[0], request=request) if is_due else None


def _record_in_base(case_config: CaseConfig, state: CaseState) -> steps.StartStep | None:
    """Under `--against`, only the base's own values show whether a far distance from eager is new."""
    if case_config.pairing != "against" or state.base != "present" or state.comparison is None:
        return None
    if not _compares_values(case_config, state) or not _on_any_rank(
        distances.could_fail, case_config, state.comparison
    ):
        return None
    for variant in map(of_base, case_config.builds):  # one after the other, so that they fit wherever one does
        if variant not in state.base_recorded:
            return _start(
                case_config, state, [BuildRequest(build=Build(variant=variant), recorded=case_config.recorded)]
            )
    return None


def _compare_in_base(case_config: CaseConfig, state: CaseState) -> steps.CompareStep | None:
    subject = of_base(case_config.subject)
    if subject not in state.base_recorded or state.base_comparison:
        return None
    request = protocol.Compare(subject=subject, eager=of_base(EAGER), tolerances=case_config.tolerances)
    return steps.CompareStep(by=state.live[0], request=request)


def _on_times(case_config: CaseConfig, state: CaseState) -> Step | None:
    if not case_config.timed or state.is_broken(case_config.timed):
        return None
    untimed = [build for build in state.live if build.variant in case_config.timed_as and build not in state.timed]
    together = {case_config.timed_as[build.variant]: build for build in untimed if build.sample == untimed[0].sample}
    return steps.TimeStep(builds=together, tolerance=case_config.rules.latency.tolerance) if together else None


def _divide(case_config: CaseConfig, state: CaseState) -> steps.AttributeCostStep | None:
    """The shares say where a cost grew, and go into a new baseline. A case in which nothing moved needs neither."""
    subject = Build(variant=case_config.subject)
    if not case_config.defers_shares or state.divided or subject not in state.live:
        return None
    result, asked = conclusion.judged(case_config, state)
    moved = any(figure.status not in ("unchanged", "new") for figure in result.figures)
    is_needed = moved or asked or any(finding.acceptable for finding in result.findings)
    return steps.AttributeCostStep(by=subject, quietly=bool(state.samples)) if is_needed else None


def _with_live_builds(case_config: CaseConfig, state: CaseState) -> Step:
    """Wait, compare, time, count, divide and stop, in that order, as far as each is still needed."""
    compares = _compares_values(case_config, state)
    if compares and (step := _beside_the_builds(case_config, state)):
        return step
    if state.pending:  # the first builds one by one, since each that settles may make other work possible
        return steps.AwaitStep(builds=state.pending if state.pending[0].sample else state.pending[:1])
    if compares and (step := _compare(case_config, state) or _compare_in_base(case_config, state)):
        return step
    if step := _on_times(case_config, state):
        return step
    first = (build for build in state.live if build.sample == 0 and build.variant not in SECOND_OPINIONS)
    uncounted = tuple(build for build in first if build.variant not in state.counted)
    return steps.RunProbesStep(builds=uncounted) if uncounted else _divide(case_config, state) or steps.StopStep()


def _second_opinion(case_config: CaseConfig, state: CaseState) -> Variant | None:
    if state.comparison is None or not _compares_values(case_config, state):
        return None
    # A borrowed reference may have used caches that eager filled in its own precision, so it can only acquit.
    doubted = state.borrowed == "recorded" and _on_any_rank(
        rounding.convicted_by_reference, case_config, state.comparison
    )
    skewed = _reference_draws(case_config, state) and _on_any_rank(
        rounding.differs_at_random, case_config, state.comparison
    )
    wanted = _on_any_rank(rounding.wants_reference, case_config, state.comparison)
    if _is_untried(state, REFERENCE) and (doubted or skewed or wanted):
        return REFERENCE
    if _is_untried(state, PERTURBED) and _on_any_rank(distances.wants_perturbation, case_config, state.comparison):
        return PERTURBED
    return ALIGNED if _wants_aligned(case_config, state) else None


def _toward(case_config: CaseConfig, state: CaseState, goal: Goal) -> steps.StartStep | None:
    """The next builds to time. A sample that was begun is finished even if the time budget is spent."""
    if not state.samples or state.is_broken(case_config.timed):
        return None
    variants = (*case_config.builds, *([of_base(case_config.subject)] if goal.paired else ()))

    turns = _takes_turns(case_config, state, len(variants))

    def untimed(number: int) -> list[BuildRequest]:
        # Builds that take turns change their order from sample to sample, so that a drift favours neither.
        builds = (Build(variant=each, sample=number) for each in variants[:: -1 if turns and number % 2 else 1])
        return [BuildRequest(build=build) for build in builds if build not in state.timed]

    have = len(state.samples)
    orders = untimed(have - 1) if have > 1 and goal == state.goal else []
    if not orders and have < goal.samples and not conclusion.time_is_spent(case_config, state):
        builds = min(case_config.room.builds, case_config.room.share_bytes // (_footprint(case_config, state) or 1))
        numbers = range(have, min(goal.samples, have + max(1, builds // len(variants))))
        orders = [order for number in numbers for order in untimed(number)]
    return _start(case_config, state, orders[:1] if turns else orders, goal) if orders else None


def _wanted_processes(case_config: CaseConfig, result: CaseResult, asked: MoreProcesses | None) -> MoreProcesses | None:
    """What the judge asks for; and for a case that may be accepted, all that a baseline needs."""
    timing = result.measurement.timing if result.measurement else None
    if timing is None or result.wrong or case_config.explaining:
        return None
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


def _after_judging(case_config: CaseConfig, state: CaseState) -> Step | Done:
    result, asked = conclusion.judged(case_config, state)
    more = _wanted_processes(case_config, result, asked)
    if more is None or result.measurement is None or (timing := result.measurement.timing) is None:
        return Done(result=result)
    paired = more.paired or any("base" in sample.blocks for sample in state.samples.values())
    if paired and state.base == "unknown":
        return steps.FindBaseStep()
    lacking = more.processes - (len(timing.base_ratios) if more.paired else timing.processes)
    return _toward(case_config, state, Goal(samples=len(state.samples) + lacking, paired=paired)) or Done(result=result)


def next_step(case_config: CaseConfig, state: CaseState) -> Step | Done:
    if state.abandoned:
        return steps.StopStep()
    if state.fatal:
        return Done(result=conclusion.unmeasured(case_config, state, state.fatal))
    if case_config.pairing == "against" and state.base == "unknown":
        return steps.FindBaseStep()
    if start := _start_first_builds(case_config, state):
        return start
    if state.live:
        return _with_live_builds(case_config, state)
    if opinion := _second_opinion(case_config, state):
        return _start(case_config, state, [_order_opinion(case_config, state, opinion)])
    if start := _record_in_base(case_config, state):
        return start
    # Times are judged only when a goal is reached, because each look at them is a chance for a false alarm.
    return _toward(case_config, state, state.goal) or _after_judging(case_config, state)


def run_case(case_config: CaseConfig, execute: Callable[[Step], tuple[StepOutcome, float]]) -> CaseResult:
    """Follow the plan to its end. `execute` does a step, and returns its outcome and the seconds that it took."""
    state = CaseState(alone=case_config.spec.exclusive)
    while not isinstance(step := next_step(case_config, state), Done):
        state = learn(case_config, state, step, *execute(step))
    builds = {variant.label: built.seconds for variant, built in state.built.items()}
    seconds = {phase: round(spent, 2) for phase, spent in state.seconds.items()}
    return dataclasses.replace(step.result, seconds=seconds, build_seconds=builds)
