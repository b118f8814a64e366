"""The planner's steps for `variations`, and the measurement that follows from their outcomes. All of it is pure."""

import dataclasses
from collections.abc import Iterator

from compile_gate.checks.shared import distances, rounding
from compile_gate.config.checks import ClosenessRule, Rules
from compile_gate.engine.cases import steps
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.case_state import CaseState
from compile_gate.engine.cases.steps import Build
from compile_gate.schema import protocol
from compile_gate.schema.measurement import Measurement, Missing
from compile_gate.schema.results import CaseResult
from compile_gate.schema.values import Difference
from compile_gate.schema.variants import COMPILED, EAGER, Revision, Trait
from compile_gate.schema.variations import (
    UNKNOWN_OPERATOR,
    KnownVariations,
    Unrepeated,
    Variation,
    VariationResults,
    WrongVariation,
)

# Each costs at least two more processes, and one fault often shows in several variations.
_MAX_CONFIRMED = 4
_MAX_KEYS = 20
_WRAPPER = "_orig_mod."
_DECLARED_CALLS_ARE_WRONG = "the declared calls are wrong already"


def _tolerances(case_config: CaseConfig) -> dict[str, protocol.Tolerance]:
    """Return the tolerance of each check of values whose rule is on. `--only variations` leaves them all in."""
    tolerances = {}
    for check in distances.CHECKS:
        rule = case_config.rules.of(check)
        if isinstance(rule, ClosenessRule) and rule.severity != "off":
            tolerances[check] = protocol.Tolerance(atol=rule.atol, rtol=rule.rtol)
    return tolerances


def _is_measured(case_config: CaseConfig, state: CaseState) -> bool:
    """Whether the case has the check, and every hook that it needs works."""
    missing = (missing for measurement in state.measurements.values() for missing in measurement.missing)
    has_the_check = "variations" in case_config.measured and EAGER in case_config.builds
    return has_the_check and not any(lost.check == "variations" for lost in missing)


def _knows_unordered_sums(case_config: CaseConfig, compiled: protocol.BuildDescription) -> bool:
    """Whether the baseline has every operator with atomic adds, so that repeating a call could show nothing new."""
    known = case_config.stored.variations if case_config.stored else None
    operators = {cause.operator for cause in compiled.unordered_sums}
    return known is not None and bool(operators) and operators.issubset(known.unordered_sums)


def for_live_builds(case_config: CaseConfig, state: CaseState) -> steps.Step | None:
    """Return the next step for builds that have been timed and probed, or None if they can stop."""
    if not _is_measured(case_config, state):
        return None
    live = [Build(variant=variant) for variant in (EAGER, COMPILED, of_base(COMPILED))]
    live = [build for build in live if build in state.live]
    undescribed = tuple(build for build in live if build.variant not in state.descriptions)
    if undescribed:
        return steps.DescribeStep(builds=undescribed)
    if state.screening or Build(variant=COMPILED) not in live:
        return None
    eager, compiled = state.descriptions[EAGER], state.descriptions[COMPILED]
    rule = case_config.rules.variations
    has_recorded = bool(case_config.recorded)
    eager_repeats = has_recorded and state.built[EAGER].repeats
    may_not_repeat = compiled.has_atomic_adds or (eager_repeats and not state.built[COMPILED].repeats)
    if state.built[EAGER].random and Trait.TORCH_KERNELS not in case_config.spec.builder(COMPILED).traits:
        may_not_repeat = False  # torch's seed does not reach another runtime
    return steps.TryVariationsStep(
        compiled=Build(variant=COMPILED),
        eager=Build(variant=EAGER) if Build(variant=EAGER) in live else None,
        request=protocol.ListVariations(deep=rule.deep, extreme_values=rule.extreme_values),
        tolerances=_tolerances(case_config),
        same_models=eager.models_hash == compiled.models_hash,
        eager_repeats=eager_repeats and not state.built[EAGER].random,
        may_not_repeat=may_not_repeat and not _knows_unordered_sums(case_config, compiled),
    )


def _is_wrong_value(difference: Difference) -> bool:
    if difference.kind == "nonfinite":
        return not difference.eager_nonfinite
    return difference.kind in ("elements", "form", "written")


def _outputs_first(difference: Difference) -> int:
    return distances.CHECKS.index(difference.place.check)


def _declared_calls_are_wrong(case_config: CaseConfig, state: CaseState) -> bool:
    """Whether another check reports a wrong value, which every variation would only show again."""
    if state.comparison is None:
        return False
    return any(map(_is_wrong_value, rounding.real_differences(state.comparison, case_config.rules).differences))


def _confirmation(
    case_config: CaseConfig, suspect: steps.Suspect, variation: Variation, revision: Revision
) -> steps.ConfirmVariationStep:
    """Return the step that checks a variation in fresh builds.

    A tolerance that is set was chosen for the declared calls, and a longer sum rounds more. So it has only filtered the
    suspects, and here the reference decides.
    """
    declared = dataclasses.replace(
        case_config,
        rules=Rules(),
        checks=frozenset(_tolerances(case_config)),
        stored=None,
        stored_as=None,
        pairing=None,
        refreshing=True,
        explaining=False,
    )
    return steps.ConfirmVariationStep(
        variation=variation, revision=revision, may_raise=suspect.raised, case_config=declared
    )


def next_confirmation(case_config: CaseConfig, state: CaseState) -> steps.ConfirmVariationStep | None:
    """Return the step that checks the next suspect, first in its simplest form, or None if all are settled.

    Under `--against`, a wrong one is then checked in the base revision, to learn whether it is new.
    """
    if not state.screening or not state.screening.suspects or _declared_calls_are_wrong(case_config, state):
        return None
    has_base = case_config.pairing == "against" and state.base == "present"
    for suspect in state.screening.suspects[:_MAX_CONFIRMED]:
        for variation in (suspect.simplest, suspect.found):
            if (variation, Revision.CHANGE) not in state.confirmed:
                return _confirmation(case_config, suspect, variation, Revision.CHANGE)
            if state.confirmed[variation, Revision.CHANGE]:
                if has_base and (variation, Revision.BASE) not in state.confirmed:
                    return _confirmation(case_config, suspect, variation, Revision.BASE)
                break
    return None


def fault_in(step: steps.ConfirmVariationStep, result: CaseResult, state: CaseState) -> WrongVariation | None:
    """Return the fault that the plan of a declared variation has shown, or None if it has shown none."""
    if state.fatal:
        failure = state.fatal.worker_failure
        only_compiled_failed = state.fatal.variant == COMPILED and EAGER in state.built
        if step.may_raise and only_compiled_failed and failure.kind in ("raised", "error"):
            return WrongVariation(variation=step.variation, error=failure.message, location=failure.location)
        return None
    values = result.measurement.values if result.measurement else None
    if values is None or values.other_start:
        return None
    wrong = sorted(filter(_is_wrong_value, values.differences), key=_outputs_first)
    if not wrong:
        return None
    return WrongVariation(variation=step.variation, values=dataclasses.replace(values, differences=tuple(wrong)))


def _wrong_in(state: CaseState, revision: Revision) -> tuple[WrongVariation, ...]:
    return tuple(wrong for (_, of), wrong in state.confirmed.items() if wrong and of is revision)


def _other_keys(compiled: protocol.BuildDescription, eager: protocol.BuildDescription) -> Iterator[str]:
    """Yield each key that only one build's checkpoint has. Those inside a compiled submodule end at its wrapper.

    A model that the factory converts on purpose, as by fusing or quantizing it, is expected to have other keys.
    """
    for model, keys in compiled.checkpoint_keys.items():
        # A factory that always calls `torch.compile` gives the eager build the same wrappers.
        in_eager = {key.replace(_WRAPPER, "") for key in eager.checkpoint_keys.get(model, keys)}
        added = set(keys) - in_eager
        lost = in_eager - {key.replace(_WRAPPER, "") for key in keys}
        for key in added | lost:
            start, wrapper, _ = key.partition(_WRAPPER)
            if wrapper or compiled.models_hash == eager.models_hash:
                yield start + wrapper


def _known(state: CaseState, revision: Revision, *, deep: bool) -> KnownVariations:
    """Return what a baseline would keep of one revision. Its checkpoints are compared with the change's eager ones."""
    nothing = protocol.BuildDescription()
    compiled = state.descriptions.get(dataclasses.replace(COMPILED, revision=revision), nothing)
    keys = sorted(set(_other_keys(compiled, state.descriptions.get(EAGER, nothing))))
    return KnownVariations(
        wrong=tuple(wrong.as_known for wrong in _wrong_in(state, revision)),
        deep=deep,
        checkpoint_keys=tuple(keys[:_MAX_KEYS]),
        unordered_sums=tuple(sorted(cause.operator for cause in compiled.unordered_sums)),
    )


def known_in_base(state: CaseState, now: Measurement) -> KnownVariations | None:
    return _known(state, Revision.BASE, deep=True) if now.variations else None


def _unrepeated(state: CaseState, screening: steps.Screening) -> Unrepeated | None:
    place = screening.unrepeated
    if place is None:
        return None
    causes = state.descriptions[COMPILED].unordered_sums
    if place.check == "numerics":
        causes = tuple(cause for cause in causes if not cause.backward) or causes
    return Unrepeated(path=place.path, causes=causes)


def with_variations(case_config: CaseConfig, state: CaseState, now: Measurement) -> Measurement:
    """Return the measurement with what the variations have shown."""
    screening = state.screening
    if screening is None:
        return now
    if screening.problem:
        lost = Missing(check="variations", reason=screening.problem.rstrip("."))
        now = dataclasses.replace(now, missing=(*now.missing, lost))
        if not _wrong_in(state, Revision.CHANGE):  # a refresh must not forget the faults that were not looked for
            return dataclasses.replace(now, variations=None, variation_results=None)
    results = VariationResults(
        ran_compiled=screening.ran_compiled,
        refused=screening.refused,
        dropped=screening.dropped,
        reason=screening.reason,
        wrong=_wrong_in(state, Revision.CHANGE),
        unrepeated=_unrepeated(state, screening),
    )
    if _declared_calls_are_wrong(case_config, state):
        results = VariationResults(reason=_DECLARED_CALLS_ARE_WRONG)
    known = _known(state, Revision.CHANGE, deep=case_config.rules.variations.deep)
    if results.unrepeated and not results.unrepeated.causes:
        known = dataclasses.replace(known, unordered_sums=(*known.unordered_sums, UNKNOWN_OPERATOR))
    return dataclasses.replace(now, variations=known, variation_results=results)
