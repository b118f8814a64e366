"""Tells rounding from faults, by deciding which of the differences that a worker measured are real.

The reference is the eager build in a wider precision. A perturbed pass is an eager pass with slightly different
rounding, which shows whether a value is ill-conditioned.
"""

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

# With fewer elements, the ratio of two errors is itself too noisy to rely on.
_FEW_ELEMENTS = 32
# Trained weights may differ by this share of how far training moved them, or by this many roundings if that is more.
_SHARE_OF_UPDATE, _ROUNDINGS = 0.01, 3
_MAX_PER_KIND = 20
_SLOPE_TOLERANCES = 3
_FLOAT32_ROUNDING = 1e-6
# In a well-conditioned result, perturbed rounding moves eager's value by up to twice eager's own error.
_TYPICAL_PERTURBATION_FACTOR = 3


def far_share(dtype: str, comparison: Comparison) -> float:
    """Return the share of a value's RMS beyond which a distance is far more than rounding."""
    return waivers.NEAR_THE_REFERENCE.bound * max(rtol_of(dtype), rtol_of(comparison.coarsest_dtype))


def _far_apart(error_rms: float, rms: float, dtype: str, comparison: Comparison) -> bool:
    """Whether two values differ by more than rounding can explain. This test needs no reference."""
    return error_rms > far_share(dtype, comparison) * rms + 1e-6


def computed_something_else(found: AgainstReference) -> bool:
    """Whether the reference is so far from both builds that comparing their errors against it means nothing."""
    nearest = min(found.compiled.rms, found.eager.rms)
    return not found.elements or (found.reference_rms > 0.3 * found.eager_rms and nearest > 0.5 * found.reference_rms)


def usable_reference(elements: WrongElements, comparison: Comparison) -> AgainstReference | None:
    """Return the value's errors against the reference, or None if there is none or it is no more precise than eager.

    A float32 reference says nothing about a value that eager itself computed in float32 throughout.
    """
    reference = elements.reference
    both_are_float32 = comparison.reference_dtype == "float32" and elements.dtype.endswith("float32")
    if reference and both_are_float32 and reference.eager.relative_rms <= _FLOAT32_ROUNDING:
        return None
    return reference


def started_elsewhere(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether the reference started from other weights.

    Uninitialized memory also differs at the start, but leaves the results close. So the results must be far apart too.
    """
    reference = elements.reference
    if reference is None or not comparison.reference_other_start:
        return False
    return _far_apart(reference.eager.rms, reference.eager_rms, elements.dtype, comparison)


def deciding_reference(elements: WrongElements, comparison: Comparison) -> AgainstReference | None:
    """Return the value's errors against the reference, if that is precise enough and computed the same thing."""
    reference = usable_reference(elements, comparison)
    if reference is None or started_elsewhere(elements, comparison) or computed_something_else(reference):
        return None
    return reference


def is_rescaled(elements: WrongElements, found: AgainstReference, comparison: Comparison) -> bool:
    """Whether the compiled value is off by a constant factor.

    Rounding errs in all directions. A wrong factor errs in one, so it stands out even when its RMS error does not. The
    gradients of a Llama 1B in mixed precision lie 4% from the reference, but their scale only 0.1%.
    """
    if found.elements < 1000 or elements.after_training or not found.reference_rms:
        return False
    eagers_error = found.eager.rms / found.reference_rms
    rtol = max(rtol_of(elements.dtype), rtol_of(comparison.coarsest_dtype))
    return abs(found.compiled.scale_error) > max(eagers_error, 3 * abs(found.eager.scale_error)) + rtol


def excess_error(elements: WrongElements, found: AgainstReference, comparison: Comparison) -> float | None:
    """Return the compiled build's error against the reference as a multiple of eager's, or None if it is acceptable.

    The factors on the RMS error are those of PyTorch's own accuracy tests. An RMS hides a few wrong elements, so the
    largest error is bounded too. After a training step each build has weights of its own, so the ratio of their errors
    is partly chance, and the ratio of their largest errors is only chance.
    """
    own_rtol = rtol_of(elements.dtype)
    rtol = 0.0  # integers are not rounded
    if own_rtol:
        rtol = max(own_rtol, rtol_of(comparison.coarsest_dtype))
    factor = 2
    if rtol > rtol_of("float32") or found.elements < 1000:
        factor = 3
    slack = own_rtol / 10
    if found.elements < _FEW_ELEMENTS or elements.after_training:
        slack = rtol
    compiled, eager = found.compiled, found.eager
    if compiled.relative_rms > factor * eager.relative_rms + slack:
        return compiled.relative_rms / (eager.relative_rms or 1e-300)
    if is_rescaled(elements, found, comparison):
        return compiled.rms / (eager.rms or 1e-300)
    # One element is a smaller share of a block's size than of its own.
    largest = 2 * factor * eager.relative_max + rtol / math.sqrt(elements.block)
    if not elements.after_training and compiled.relative_max > largest:
        return compiled.relative_max / (eager.relative_max or 1e-300)
    return None


def _looks_like_rounding(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether a value without a reference is within `rtol` on the whole, and has no element far beyond that."""
    if not elements.wrong_at_coarsest_dtype:
        return True
    deviation, far = elements.compiled_deviation, far_share(elements.dtype, comparison)
    if deviation is None or not rtol_of(elements.dtype):
        return False
    largest = far / math.sqrt(elements.block)  # one element is a smaller share of a block's size than of its own
    return deviation.relative_rms <= far / waivers.NEAR_THE_REFERENCE.bound and deviation.relative_max <= largest


def is_cleared_by_reference(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether the reference shows that the difference is rounding. Without a usable one, its size alone decides."""
    reference = deciding_reference(elements, comparison)
    if reference is None:
        return _looks_like_rounding(elements, comparison)
    return excess_error(elements, reference, comparison) is None


def is_within_perturbation(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether perturbed rounding moves eager's own value about as far as the compiled value lies from it."""
    compiled, perturbed = elements.compiled_deviation, elements.perturbed_deviation
    if compiled is None or perturbed is None:
        return False
    if elements.error_rms > waivers.CHANCE_DISTANCE.bound * elements.eager_rms:
        return False
    rounding = max(rtol_of(elements.dtype), rtol_of(comparison.coarsest_dtype)) * elements.eager_rms
    most = waivers.ILL_CONDITIONED.bound
    most_for_one = 2 * most  # one element is a smaller sample than all, as it is against the reference
    return (
        compiled.relative_rms <= most * perturbed.relative_rms
        and compiled.relative_max <= most_for_one * perturbed.relative_max
        and compiled.size_change <= most_for_one * perturbed.size_change + rounding
    )


def _is_cleared_by_perturbation(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether the perturbed passes show that the difference comes from ill-conditioning.

    They overrule the reference only if they move eager's value far more than its own error, which means that eager lay
    so near to the reference by chance.
    """
    reference, perturbed = deciding_reference(elements, comparison), elements.perturbed_deviation
    if reference and perturbed:
        is_typical_rms = perturbed.relative_rms <= _TYPICAL_PERTURBATION_FACTOR * reference.eager.relative_rms
        is_typical_max = perturbed.relative_max <= _TYPICAL_PERTURBATION_FACTOR * reference.eager.relative_max
        if is_typical_rms and is_typical_max:
            return False
    return is_within_perturbation(elements, comparison)


def is_final(difference: Difference, rules: Rules) -> bool:
    """Whether the mismatch fails whatever a reference shows: NaN or Inf is involved, or the user set the tolerance."""
    rule = rules.of(difference.place.check)
    assert difference.elements and isinstance(rule, ClosenessRule)
    return difference.elements.largest_error is None or rule.atol is not None or rule.rtol is not None


def _within_update(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether a trained weight's error is small beside how far training moved that weight."""
    share = max(_SHARE_OF_UPDATE, _ROUNDINGS * rtol_of(comparison.coarsest_dtype))
    return elements.update_rms is not None and elements.error_rms <= share * elements.update_rms


def _needs_reference(difference: Difference, comparison: Comparison, rules: Rules) -> bool:
    """Whether only a reference can tell if this difference is rounding."""
    if difference.kind != "elements" or difference.elements is None:
        return False
    return not is_final(difference, rules) and not _within_update(difference.elements, comparison)


def wants_reference(comparison: Comparison, rules: Rules) -> bool:
    """Whether some difference needs a reference, and the comparison has none yet."""
    return not comparison.reference_dtype and any(
        _needs_reference(difference, comparison, rules) for difference in comparison.differences
    )


def _slopes_disagree(slopes: Slopes, comparison: Comparison, rules: Rules) -> bool:
    """Whether finite differences show that the compiled backward is wrong.

    Eager's gradient must agree with its forward under every seed, and the compiled one clearly disagree under most.
    """
    tolerance = slope_tolerance(comparison.coarsest_dtype)
    if any(abs(trial.ratio - 1) > tolerance for trial in slopes.eager) or len(slopes.compiled) < 2:
        return False
    limit = max(_SLOPE_TOLERANCES * tolerance, rules.gradients.rtol or 0.0)
    clearly_wrong = [trial for trial in slopes.compiled if trial.steady and abs(trial.ratio - 1) > limit]
    return 2 * len(clearly_wrong) > len(slopes.compiled)


def _is_real(difference: Difference, comparison: Comparison, rules: Rules) -> bool:
    """Whether a difference is a fault, and not rounding or ill-conditioning."""
    if difference.slopes:
        return _slopes_disagree(difference.slopes, comparison, rules)
    elements = difference.elements
    if elements is None:
        return True
    if difference.kind == "aligned":
        is_far = _far_apart(elements.error_rms, elements.eager_rms, elements.dtype, comparison)
        return is_far and not elements.is_eagers_bias
    if not _needs_reference(difference, comparison, rules):
        return is_final(difference, rules)
    return not is_cleared_by_reference(elements, comparison) and not _is_cleared_by_perturbation(elements, comparison)


def put_down_to_rounding(comparison: Comparison, rules: Rules) -> list[Difference]:
    """Return the differences that are beyond the tolerance, but pass as rounding."""
    found = []
    for difference in comparison.differences:
        is_biased = difference.elements is not None and difference.elements.is_eagers_bias
        if is_biased or (
            _needs_reference(difference, comparison, rules) and not _is_real(difference, comparison, rules)
        ):
            found.append(difference)
    return found


def differs_at_random(comparison: Comparison, rules: Rules) -> bool:
    """Whether a random value differs in a way that rounding could cause too."""
    kinds = ("element_mean", "mean", "spread", "aligned")
    return any(
        difference.kind in kinds and _is_real(difference, comparison, rules) for difference in comparison.differences
    )


def fails_against_reference(comparison: Comparison, rules: Rules) -> bool:
    """Whether some difference that needs a reference still counts as a fault."""
    differences = comparison.differences
    return any(
        _needs_reference(difference, comparison, rules) and _is_real(difference, comparison, rules)
        for difference in differences
    )


def proves_a_fault(comparison: Comparison) -> bool:
    """Whether the comparison of one subgraph shows a fault.

    A difference without a usable reference counts only if it is far beyond rounding.
    """

    def is_proof(elements: WrongElements | None) -> bool:
        if elements is None or elements.largest_error is None:
            return True
        found = usable_reference(elements, comparison)
        if found and not computed_something_else(found):
            return excess_error(elements, found, comparison) is not None
        return _far_apart(elements.error_rms, elements.eager_rms, elements.dtype, comparison)

    return any(is_proof(difference.elements) for difference in comparison.differences)


def real_differences(comparison: Comparison, rules: Rules) -> Comparison:
    """Return the comparison with only its real differences: no repeats, and only the first few of each kind."""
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
    """Return the outputs, each with how far rounding was seen to move it.

    A correct compiled build is another rounding of the same computation, so its distance from eager measures that.
    """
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
