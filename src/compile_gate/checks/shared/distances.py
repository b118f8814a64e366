"""Limits how far compiled values may lie from eager's, even when the difference passes as rounding.

A compiled value can be nearer to float64 than eager's, and still differ from the result that the model was trained and
tested with. So a distance that is far beyond the dtype's rounding warns, and fails when it is new.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from compile_gate.checks.shared import rounding, waivers
from compile_gate.checks.shared.context import CheckContext, Outcomes
from compile_gate.config.checks import Rules
from compile_gate.schema.measurement import EagerDistance
from compile_gate.schema.values import Comparison, Difference, WrongElements, rtol_of
from compile_gate.text.quantities import show, significant
from compile_gate.text.wording import listed, quote

CHECKS = ("numerics", "gradients", "state")
Distances = dict[str, tuple[EagerDistance, ...]]

_ALLOWED_GROWTH = waivers.KNOWN_ERROR.bound
# A difference is eager's own if eager lies over this many times as far from the reference as the compiled value does.
# Such a difference is never put down to ill-conditioning, so this threshold makes verdicts stricter.
_EAGER_IS_OFF_FACTOR = 3
_MOST_STORED, _MOST_NAMED = 20, 4
_FIXES = {
    "ill-conditioned": "Use `compare=` to pick values that are well defined, such as scores in place of their ranks.",
    "far": (
        "Eager rounds each intermediate result, and Inductor keeps many in float32. Compute the sensitive part in "
        'float32 in both builds, or compile with `options={"emulate_precision_casts": True}`.'
    ),
}


def _only_eager_is_off(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether the compiled value agrees with the reference, and only eager's low precision causes the difference."""
    if elements.is_eagers_bias:
        return True
    reference = rounding.deciding_reference(elements, comparison)
    if reference is None or rtol_of(comparison.coarsest_dtype) <= rtol_of("float32") or not rtol_of(elements.dtype):
        return False
    agrees = reference.compiled.rms <= rounding.far_share(elements.dtype, comparison) * reference.reference_rms
    return agrees and _EAGER_IS_OFF_FACTOR * reference.compiled.rms < reference.eager.rms


def _is_meaningful(difference: Difference, comparison: Comparison) -> bool:
    """Whether this value's distance from eager is worth tracking.

    Gradients and trained values are mostly left out, since training turns noise in gradients into whole steps.
    """
    elements = difference.elements
    assert elements
    if not elements.is_eagers_bias and not rounding.is_cleared_by_reference(elements, comparison):
        return True  # the value passed only because it is ill-conditioned
    if difference.place.check == "gradients":
        return False
    is_trained = elements.after_training or elements.of_an_optimizer
    return not is_trained or _only_eager_is_off(elements, comparison)


def _distance(difference: Difference, comparison: Comparison) -> EagerDistance:
    """Return how far one value lies from eager's, with the limit beyond which that counts as far."""
    elements, path = difference.elements, difference.place.path
    assert elements
    if not rtol_of(elements.dtype):  # count the integers that differ: the gap between two indices means nothing
        share = significant(elements.wrong / elements.total, 2)
        return EagerDistance(path=path, share=share, limit=waivers.NEAR_TIES.bound, ill_conditioned=True)
    is_unstable = rounding.is_within_perturbation(elements, comparison)
    return EagerDistance(
        path=path,
        share=significant(elements.error_rms / (elements.eager_rms or elements.error_rms or 1), 2),
        limit=significant(rounding.far_share(elements.dtype, comparison), 2),
        ill_conditioned=is_unstable and not _only_eager_is_off(elements, comparison),
    )


def _worth_storing(distances: Iterable[EagerDistance]) -> tuple[EagerDistance, ...]:
    """Return the distance that is largest for its limit, and the others that would be far if doubled, one per path."""
    by_path: dict[str, EagerDistance] = {}
    for distance in sorted(distances, key=lambda distance: (-distance.share / distance.limit, distance.path)):
        if not by_path or _ALLOWED_GROWTH * distance.share > distance.limit:
            by_path.setdefault(distance.path, distance)
    return tuple(by_path.values())[:_MOST_STORED]


def _by_check(differences: Sequence[Difference], comparison: Comparison, checks: Collection[str]) -> Distances:
    """Return the distances worth storing, for each of `checks` that tracks distances."""
    found = {}
    for check in CHECKS:
        if check in checks:
            own = (difference for difference in differences if difference.place.check == check)
            found[check] = _worth_storing(_distance(difference, comparison) for difference in own)
    return found


def _passed_as_rounding(comparison: Comparison, rules: Rules) -> list[Difference]:
    """Return the differences that pass as rounding, and whose distance is worth tracking."""
    excused = rounding.put_down_to_rounding(comparison, rules)
    return [difference for difference in excused if _is_meaningful(difference, comparison)]


def measure(comparison: Comparison, rules: Rules, checks: Collection[str]) -> Distances:
    """Return the distances of the values that pass as rounding, by check."""
    return _by_check(_passed_as_rounding(comparison, rules), comparison, checks)


def measure_in_base(comparison: Comparison, checks: Collection[str]) -> Distances:
    """Return the distances of the base revision's values. No reference is run for it, so every difference counts."""
    differences = [difference for difference in comparison.differences if difference.kind == "elements"]
    return _by_check(differences, comparison, checks)


def _far_and_unexplained(comparison: Comparison, rules: Rules) -> Iterator[WrongElements]:
    """Yield the values that pass as rounding, lie far from eager's, and are not known to be ill-conditioned."""
    for difference in _passed_as_rounding(comparison, rules):
        distance = _distance(difference, comparison)
        if difference.elements and distance.is_far and not distance.ill_conditioned:
            yield difference.elements


def could_fail(comparison: Comparison, rules: Rules) -> bool:
    """Whether some distance would fail if it were new."""
    return any(_far_and_unexplained(comparison, rules))


def wants_perturbation(comparison: Comparison, rules: Rules) -> bool:
    """Whether a value would fail, or may fail, unless it turns out to be ill-conditioned."""
    if comparison.other_start:
        return False
    if rounding.fails_against_reference(comparison, rules):
        return True
    return any(not _only_eager_is_off(elements, comparison) for elements in _far_and_unexplained(comparison, rules))


def _baseline_distance(
    distance: EagerDistance, now: Sequence[EagerDistance], before: Sequence[EagerDistance]
) -> EagerDistance | None:
    """Return the baseline's distance for the same value, or None.

    If the baseline lacks this path, use the largest distance whose path is gone: the value may have been renamed.
    """
    paths_now = {other.path for other in now}
    same = [earlier for earlier in before if earlier.path == distance.path]
    gone = [earlier for earlier in before if earlier.path not in paths_now]
    return max(same or gone, key=lambda earlier: earlier.share, default=None)


def _is_new(distance: EagerDistance, earlier: EagerDistance | None) -> bool:
    """Whether a distance is missing from the baseline, or has grown by more than is allowed."""
    if earlier is None:
        return True
    if earlier.is_far and earlier.ill_conditioned:
        return distance.share > waivers.CHANCE_DISTANCE.bound * earlier.share
    return distance.share > _ALLOWED_GROWTH * earlier.share


def _describe_others(distances: Sequence[EagerDistance]) -> tuple[str, ...]:
    """Return a line of details that names further values and their distances, if there are any."""
    if not distances:
        return ()
    names = [f"{quote(distance.path)} ({show(distance.share, '%')})" for distance in distances[:_MOST_NAMED]]
    if len(distances) > _MOST_NAMED:
        names.append(f"{len(distances) - _MOST_NAMED} more")
    return (f"Also {listed(names)}.",)


def judge(context: CheckContext, check: str) -> Outcomes:
    """Fail each far distance that is new, and warn of the other far ones."""
    now = context.now.distances.get(check)
    if now is None:
        return
    before = context.baseline.distances.get(check)
    if context.pairing != "against":
        yield from context.newer_than_the_baseline(before)
    known, ill_conditioned = [], []
    far = [distance for distance in now if distance.is_far]
    for distance in far:
        earlier = _baseline_distance(distance, now, before or ())
        if distance.ill_conditioned:
            ill_conditioned.append(distance)
        elif before is None or not _is_new(distance, earlier):
            known.append(distance)
        else:
            was = f"up from {show(earlier.share, '%')}" if earlier else "which is new"
            message = f"Compiled, {quote(distance.path)} lies {show(distance.share, '%')} from eager's value, {was}."
            details = (f"Rounding explains up to {show(distance.limit, '%')}.",)
            yield context.finding(
                check,
                "new_distance",
                message,
                details=details,
                fix=_FIXES["far"],
                subject=distance.path,
                acceptable=True,
            )
    if known:
        first, *rest = known
        message = (
            f"Compiled, {quote(first.path)} lies {show(first.share, '%')} from eager's value. "
            f"Rounding explains up to {show(first.limit, '%')}."
        )
        yield context.finding(
            check,
            "known_distance",
            message,
            subject=first.path,
            severity="warn",
            details=_describe_others(rest),
            fix=_FIXES["far"],
        )
    if ill_conditioned:
        first, *rest = ill_conditioned
        message = (
            f"{quote(first.path)} is ill-conditioned, so it could hardly be compared: "
            f"it differs by {show(first.share, '%')}, and rounding alone moves it as far."
        )
        fix = _FIXES["ill-conditioned"] if check == "numerics" else ""
        yield context.finding(
            check,
            "ill_conditioned",
            message,
            subject=first.path,
            severity="warn",
            details=_describe_others(rest),
            fix=fix,
        )


def to_store(new: Distances, old: Distances, checks: Collection[str]) -> Distances:
    """Return the distances for a new baseline. A check keeps its old ones unless a large one is new or has gone."""
    stored = dict(old)
    for check in new.keys() & set(checks):
        before = old.get(check)
        if before is None or _has_moved(new[check], before) or _has_moved(before, new[check]):
            stored[check] = new[check]
    return stored


def _has_moved(now: Sequence[EagerDistance], before: Sequence[EagerDistance]) -> bool:
    """Whether a large distance is new or has doubled. Small ones do not repeat from compile to compile."""
    large = (distance for distance in now if _ALLOWED_GROWTH * distance.share > distance.limit)
    return any(_is_new(distance, _baseline_distance(distance, now, before)) for distance in large)
