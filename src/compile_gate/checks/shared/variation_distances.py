"""Tells which values of a variation lie clearly further from eager's than rounding takes them in the declared call.

This needs no reference, so it costs no process. It only picks the variations that then get one.
"""

import math

from compile_gate.checks.shared import rounding, waivers
from compile_gate.schema.values import Comparison, Difference, Place, WrongElements, rtol_of

# Other inputs round differently. A smaller factor would start more builds for nothing, and a larger one miss more.
_FACTOR = 4
# Unrelated values lie 1.4 times their size apart, so a fault could not show beside a distance of more than this.
_UNRELATED_SHARE = 0.25


def _share(elements: WrongElements) -> float:
    """Return the error as a share of the value's size, or for integers the share of elements that differ."""
    if not rtol_of(elements.dtype):
        return elements.wrong / elements.total
    return elements.compiled_deviation.relative_rms if elements.compiled_deviation else 0.0


def _largest(elements: WrongElements | None) -> float:
    return elements.compiled_deviation.relative_max if elements and elements.compiled_deviation else 0.0


def unrelated(declared: Comparison) -> set[Place]:
    """Return the values that differ so much in the declared call that no variation of them can be judged."""
    places = set()
    for difference in declared.differences:
        elements = difference.elements
        if elements is None or elements.largest_error is None or _share(elements) > _UNRELATED_SHARE:
            places.add(difference.place)
    return places


def _is_further(difference: Difference, comparison: Comparison, declared: WrongElements | None) -> bool:
    elements = difference.elements
    if elements is None or elements.largest_error is None:
        return True
    if rounding.is_cleared_by_reference(elements, comparison):
        return False
    share_as_declared = _share(declared) if declared else 0.0
    if not rtol_of(elements.dtype):
        is_half_precision = rtol_of(comparison.coarsest_dtype) > rtol_of("float32")
        near_ties = waivers.NEAR_TIES.bound if is_half_precision else 0.0
        return _share(elements) > max(_FACTOR * share_as_declared, near_ties)
    rtol = max(rtol_of(elements.dtype), rtol_of(comparison.coarsest_dtype))
    largest = rounding.far_share(elements.dtype, comparison) / math.sqrt(elements.block)
    if _share(elements) > _FACTOR * max(share_as_declared, rtol):
        return True
    return _largest(elements) > _FACTOR * max(_largest(declared), largest)


def further_than(comparison: Comparison, declared: Comparison | None = None) -> set[Place]:
    """Return the values that differ clearly more than rounding explains, and than they do in `declared`."""
    as_declared = {difference.place: difference.elements for difference in declared.differences} if declared else {}
    return {
        difference.place
        for difference in comparison.differences
        if _is_further(difference, comparison, as_declared.get(difference.place))
    }
