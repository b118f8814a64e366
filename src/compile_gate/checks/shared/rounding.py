"""Telling rounding from faults: which of the differences that a worker measured are real."""

import dataclasses
import math
from collections import Counter

from compile_gate.checks.shared import waivers
from compile_gate.config.checks import ClosenessRule, Rules
from compile_gate.schema.measurement import OTHER_OUTPUTS, WITHOUT_FILLS, Outputs
from compile_gate.schema.values import (
    AgainstReference,
    Comparison,
    Difference,
    Slopes,
    WrongElements,
    rtol_of,
    slope_tolerance,
)
from compile_gate.text.quantities import significant

# With fewer elements, the ratio of two errors is itself too noisy to judge by.
_FEW = 32
# Trained weights may differ by this share of how far training moved them, or by this many roundings if that is more.
_SHARE_OF_UPDATE, _ROUNDINGS = 0.01, 3
_MAX_PER_KIND = 20
_SLOPE_TOLERANCES = 3
_FLOAT32_ROUNDING = 1e-6
# In a well-conditioned result, perturbed rounding moves eager's value by up to twice eager's own error.
_UNLUCKY_ROUNDING = 3


def far_share(dtype: str, comparison: Comparison) -> float:
    """The share of a value's RMS beyond which a distance is far more than rounding."""
    return waivers.NEAR_THE_REFERENCE.bound * max(rtol_of(dtype), rtol_of(comparison.coarsest_dtype))


def _far_apart(error_rms: float, rms: float, dtype: str, comparison: Comparison) -> bool:
    """Whether two values differ by more than rounding can explain, where no reference can say."""
    return error_rms > far_share(dtype, comparison) * rms + 1e-6


def computed_something_else(found: AgainstReference) -> bool:
    """Whether the reference is so far from both builds that its being equally far from them means nothing."""
    nearest = min(found.compiled.rms, found.eager.rms)
    return not found.elements or (found.reference_rms > 0.3 * found.eager_rms and nearest > 0.5 * found.reference_rms)


def usable_reference(elements: WrongElements, comparison: Comparison) -> AgainstReference | None:
    """A reference in float32 cannot arbitrate a value that eager itself computed in float32 throughout."""
    found = elements.reference
    if found and elements.dtype.endswith(comparison.reference_dtype) and comparison.reference_dtype == "float32":
        return found if found.eager.relative_rms > _FLOAT32_ROUNDING else None
    return found


def started_elsewhere(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether the reference had other weights. Memory that is never set differs too, but leaves the results close."""
    found = elements.reference
    if found is None or not comparison.reference_other_start:
        return False
    return _far_apart(found.eager.rms, found.eager_rms, elements.dtype, comparison)


def deciding_reference(elements: WrongElements, comparison: Comparison) -> AgainstReference | None:
    """The reference, if it is wide enough for this value and computed the same thing as the builds."""
    found = usable_reference(elements, comparison)
    if found is None or started_elsewhere(elements, comparison) or computed_something_else(found):
        return None
    return found


def is_rescaled(elements: WrongElements, found: AgainstReference, comparison: Comparison) -> bool:
    """Rounding errs in all directions. A wrong factor errs in one, so it stands out although its RMS does not.

    The gradients of a Llama 1B in mixed precision lie 4% from the reference, and their scale 0.1%.
    """
    if found.elements < 1000 or elements.after_training or not found.reference_rms:
        return False
    eagers_error = found.eager.rms / found.reference_rms
    rtol = max(rtol_of(elements.dtype), rtol_of(comparison.coarsest_dtype))
    return abs(found.compiled.scale_error) > max(eagers_error, 3 * abs(found.eager.scale_error)) + rtol


def excess_error(elements: WrongElements, found: AgainstReference, comparison: Comparison) -> float | None:
    """How many times eager's error the compiled build has against the reference, or None if that is acceptable.

    The factors on the RMS error are those of PyTorch's own accuracy tests. An RMS hides a few wrong elements, so the
    largest error is bounded too. After a training step each build has weights of its own, so the ratio of their
    errors is partly luck, and the ratio of their largest errors is only luck.
    """
    own_rtol = rtol_of(elements.dtype)
    rtol = max(own_rtol, rtol_of(comparison.coarsest_dtype)) if own_rtol else 0.0
    factor = 3 if rtol > rtol_of("float32") or found.elements < 1000 else 2
    slack = rtol if found.elements < _FEW or elements.after_training else own_rtol / 10
    ours, theirs = found.compiled, found.eager
    if ours.relative_rms > factor * theirs.relative_rms + slack:
        return ours.relative_rms / (theirs.relative_rms or 1e-300)
    if is_rescaled(elements, found, comparison):
        return ours.rms / (theirs.rms or 1e-300)
    # One element is a smaller share of a block's size than of its own.
    largest = 2 * factor * theirs.relative_max + rtol / math.sqrt(elements.block)
    if not elements.after_training and ours.relative_max > largest:
        return ours.relative_max / (theirs.relative_max or 1e-300)
    return None


def _is_of_the_size_of_rounding(elements: WrongElements, comparison: Comparison) -> bool:
    """Judge a value that has no reference: on the whole within `rtol`, and no element far beyond that."""
    if not elements.wrong_at_coarsest_dtype:
        return True
    deviation, far = elements.compiled_deviation, far_share(elements.dtype, comparison)
    if deviation is None or not rtol_of(elements.dtype):
        return False
    largest = far / math.sqrt(elements.block)  # one element is a smaller share of a block's size than of its own
    return deviation.relative_rms <= far / waivers.NEAR_THE_REFERENCE.bound and deviation.relative_max <= largest


def is_cleared_by_reference(elements: WrongElements, comparison: Comparison) -> bool:
    found = deciding_reference(elements, comparison)
    if found is None:
        return _is_of_the_size_of_rounding(elements, comparison)
    return excess_error(elements, found, comparison) is None


def is_within_perturbation(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether other rounding moves eager's own value about as far as the compiled value lies from it."""
    compiled, perturbed = elements.compiled_deviation, elements.perturbed_deviation
    if compiled is None or perturbed is None:
        return False
    if elements.error_rms > waivers.ILL_CONDITIONED_DISTANCE.bound * elements.eager_rms:
        return False
    rounding = max(rtol_of(elements.dtype), rtol_of(comparison.coarsest_dtype)) * elements.eager_rms
    keeps_its_size = compiled.size_change <= waivers.ILL_CONDITIONED_ELEMENT.bound * perturbed.size_change + rounding
    return (
        keeps_its_size
        and compiled.relative_rms <= waivers.ILL_CONDITIONED.bound * perturbed.relative_rms
        and compiled.relative_max <= waivers.ILL_CONDITIONED_ELEMENT.bound * perturbed.relative_max
    )


def _is_cleared_by_perturbation(elements: WrongElements, comparison: Comparison) -> bool:
    """The reference has the last word, unless eager was lucky to lie so near to it."""
    found, perturbed = deciding_reference(elements, comparison), elements.perturbed_deviation
    if found and perturbed:
        is_typical_rms = perturbed.relative_rms <= _UNLUCKY_ROUNDING * found.eager.relative_rms
        is_typical_max = perturbed.relative_max <= _UNLUCKY_ROUNDING * found.eager.relative_max
        if is_typical_rms and is_typical_max:
            return False
    return is_within_perturbation(elements, comparison)


def is_final(difference: Difference, rules: Rules) -> bool:
    """Whether no reference could acquit these elements: NaN or Inf is involved, or the user set the tolerance."""
    rule = rules.of(difference.place.check)
    assert difference.elements and isinstance(rule, ClosenessRule)
    return difference.elements.largest_error is None or rule.atol is not None or rule.rtol is not None


def _within_update(elements: WrongElements, comparison: Comparison) -> bool:
    share = max(_SHARE_OF_UPDATE, _ROUNDINGS * rtol_of(comparison.coarsest_dtype))
    return elements.update_rms is not None and elements.error_rms <= share * elements.update_rms


def _is_open(difference: Difference, comparison: Comparison, rules: Rules) -> bool:
    """Whether it takes a reference to judge it."""
    if difference.kind != "elements" or difference.elements is None:
        return False
    return not is_final(difference, rules) and not _within_update(difference.elements, comparison)


def wants_reference(comparison: Comparison, rules: Rules) -> bool:
    return not comparison.reference_dtype and any(_is_open(each, comparison, rules) for each in comparison.differences)


def _slopes_disagree(slopes: Slopes, comparison: Comparison, rules: Rules) -> bool:
    """Eager must agree with its forward under every seed, and the compiled build clearly not under most."""
    tolerance = slope_tolerance(comparison.coarsest_dtype)
    if any(abs(trial.ratio - 1) > tolerance for trial in slopes.eager) or len(slopes.compiled) < 2:
        return False
    errors = [abs(trial.ratio - 1) if trial.steady else 0.0 for trial in slopes.compiled]
    limit = max(_SLOPE_TOLERANCES * tolerance, rules.gradients.rtol or 0.0)
    return 2 * sum(error > limit for error in errors) > len(errors)


def _is_real(difference: Difference, comparison: Comparison, rules: Rules) -> bool:
    if difference.slopes:
        return _slopes_disagree(difference.slopes, comparison, rules)
    if (elements := difference.elements) is None:
        return True
    if difference.kind == "aligned":
        is_far = _far_apart(elements.error_rms, elements.eager_rms, elements.dtype, comparison)
        return is_far and not elements.is_eagers_bias
    if not _is_open(difference, comparison, rules):
        return is_final(difference, rules)
    return not is_cleared_by_reference(elements, comparison) and not _is_cleared_by_perturbation(elements, comparison)


def put_down_to_rounding(comparison: Comparison, rules: Rules) -> list[Difference]:
    """The differences that are beyond the tolerance, and that pass all the same."""
    found = []
    for difference in comparison.differences:
        is_biased = difference.elements is not None and difference.elements.is_eagers_bias
        if is_biased or (_is_open(difference, comparison, rules) and not _is_real(difference, comparison, rules)):
            found.append(difference)
    return found


def differs_at_random(comparison: Comparison, rules: Rules) -> bool:
    """Whether a random value differs in a way that rounding could cause too."""
    kinds = ("element_mean", "mean", "spread", "aligned")
    return any(each.kind in kinds and _is_real(each, comparison, rules) for each in comparison.differences)


def convicted_by_reference(comparison: Comparison, rules: Rules) -> bool:
    differences = comparison.differences
    return any(_is_open(each, comparison, rules) and _is_real(each, comparison, rules) for each in differences)


def proves_a_fault(comparison: Comparison) -> bool:
    """For one region of a graph. A difference that the reference cannot arbitrate counts only if it is gross."""

    def is_proof(elements: WrongElements | None) -> bool:
        if elements is None or elements.largest_error is None:
            return True
        found = usable_reference(elements, comparison)
        if found and not computed_something_else(found):
            return excess_error(elements, found, comparison) is not None
        return _far_apart(elements.error_rms, elements.eager_rms, elements.dtype, comparison)

    return any(is_proof(difference.elements) for difference in comparison.differences)


def real_differences(comparison: Comparison, rules: Rules) -> Comparison:
    """The comparison without what is only rounding. Each value stands once, and only the first few of a kind."""
    kept: dict[object, Difference] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for difference in comparison.differences:
        place, group = difference.place, (difference.place.check, difference.kind)
        value = (place.check, place.call, place.path)
        repeated = (value, difference.kind) in kept or (
            difference.kind in ("nonfinite", "masked") and (value, "elements") in kept
        )
        if not repeated and counts[group] < _MAX_PER_KIND and _is_real(difference, comparison, rules):
            kept[value, difference.kind] = difference
            counts[group] += 1
    return dataclasses.replace(comparison, differences=tuple(kept.values()))


def with_rounding(outputs: Outputs, comparison: Comparison, rules: Rules) -> Outputs:
    """The compiled build is another rounding of the same computation, and so shows how far rounding moves it."""
    named = {sketch.path for sketch in outputs.sketches}
    rounding: dict[str, float] = {}
    for difference in comparison.differences:
        elements, place = difference.elements, difference.place
        if (
            elements
            and elements.eager_rms
            and place.check == "numerics"
            and not _is_real(difference, comparison, rules)
        ):
            path = place.path if place.path in named else OTHER_OUTPUTS
            rounding[path] = max(rounding.get(path, 0.0), significant(elements.error_rms / elements.eager_rms, 2))
    # Random values are not compared, so nothing is known of them.
    least = None if comparison.draws else 0.0
    sketches = (
        dataclasses.replace(sketch, rounding=rounding.get(sketch.path.removesuffix(WITHOUT_FILLS), least))
        for sketch in outputs.sketches
    )
    return dataclasses.replace(outputs, sketches=tuple(sketches))
