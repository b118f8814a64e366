"""Bounds what rounding may excuse: the distance of the compiled values from eager's.

A compiled value can be nearer to float64 than eager's and still be another result than the one that the model was
trained and tested with. So a distance that is far beyond the dtype's rounding warns, and fails when it is new.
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

_NEW_FACTOR = waivers.KNOWN_DISTANCE.bound
# Near ties decide some indices in any model, and an index that differs is simply another one.
_FAR_SHARE_OF_INTEGERS = 0.25
_MOST_STORED, _MOST_NAMED = 20, 4
_FIXES = {
    "ill-conditioned": "Use `compare=` to pick values that are well defined, such as scores in place of their ranks.",
    "far": (
        "Eager rounds each intermediate result, and Inductor keeps many in float32. Compute the sensitive part in "
        'float32 in both builds, or compile with `options={"emulate_precision_casts": True}`.'
    ),
}


def _only_eager_is_off(elements: WrongElements, comparison: Comparison) -> bool:
    """Whether the compiled value agrees with the reference, and eager's half precision took its value elsewhere."""
    if elements.is_eagers_bias:
        return True
    found = rounding.deciding_reference(elements, comparison)
    if found is None or rtol_of(comparison.coarsest_dtype) <= rtol_of("float32") or not rtol_of(elements.dtype):
        return False
    agrees = found.compiled.rms <= rounding.far_share(elements.dtype, comparison) * found.reference_rms
    return agrees and 3 * found.compiled.rms < found.eager.rms


def _is_meaningful(difference: Difference, comparison: Comparison) -> bool:
    """Whether the distance of this value says anything. Training turns noise in gradients into whole steps."""
    elements = difference.elements
    assert elements
    if not elements.is_eagers_bias and not rounding.is_cleared_by_reference(elements, comparison):
        return True  # only its ill-conditioning lets it pass
    if difference.place.check == "gradients":
        return False
    is_trained = elements.after_training or elements.of_an_optimizer
    return not is_trained or _only_eager_is_off(elements, comparison)


def _distance(difference: Difference, comparison: Comparison) -> EagerDistance:
    elements, path = difference.elements, difference.place.path
    assert elements
    if not rtol_of(elements.dtype):
        share = significant(elements.wrong / elements.total, 2)
        return EagerDistance(path=path, share=share, limit=_FAR_SHARE_OF_INTEGERS, ill_conditioned=True)
    is_unstable = rounding.is_within_perturbation(elements, comparison)
    return EagerDistance(
        path=path,
        share=significant(elements.error_rms / (elements.eager_rms or elements.error_rms or 1), 2),
        limit=significant(rounding.far_share(elements.dtype, comparison), 2),
        ill_conditioned=is_unstable and not _only_eager_is_off(elements, comparison),
    )


def _worth_storing(distances: Iterable[EagerDistance]) -> tuple[EagerDistance, ...]:
    """The largest distance, and each other one that would be far if it doubled. Each path stands once."""
    by_path: dict[str, EagerDistance] = {}
    for distance in sorted(distances, key=lambda distance: (-distance.share / distance.limit, distance.path)):
        if not by_path or _NEW_FACTOR * distance.share > distance.limit:
            by_path.setdefault(distance.path, distance)
    return tuple(by_path.values())[:_MOST_STORED]


def _by_check(differences: Sequence[Difference], comparison: Comparison, checks: Collection[str]) -> Distances:
    found = {}
    for check in CHECKS:
        if check in checks:
            own = (difference for difference in differences if difference.place.check == check)
            found[check] = _worth_storing(_distance(difference, comparison) for difference in own)
    return found


def _excused(comparison: Comparison, rules: Rules) -> list[Difference]:
    excused = rounding.put_down_to_rounding(comparison, rules)
    return [difference for difference in excused if _is_meaningful(difference, comparison)]


def measure(comparison: Comparison, rules: Rules, checks: Collection[str]) -> Distances:
    """The distances of the values that pass as rounding."""
    return _by_check(_excused(comparison, rules), comparison, checks)


def measure_in_base(comparison: Comparison, checks: Collection[str]) -> Distances:
    """The distances of the base revision's values. It has no reference, so every difference counts."""
    differences = [difference for difference in comparison.differences if difference.kind == "elements"]
    return _by_check(differences, comparison, checks)


def _far_and_unexplained(comparison: Comparison, rules: Rules) -> Iterator[WrongElements]:
    for difference in _excused(comparison, rules):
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
    if rounding.convicted_by_reference(comparison, rules):
        return True
    return any(not _only_eager_is_off(elements, comparison) for elements in _far_and_unexplained(comparison, rules))


def _earlier(
    distance: EagerDistance, now: Sequence[EagerDistance], before: Sequence[EagerDistance]
) -> EagerDistance | None:
    """The earlier distance of the same value. One that is gone may be this value under its former name."""
    paths_now = {other.path for other in now}
    same = [earlier for earlier in before if earlier.path == distance.path]
    gone = [earlier for earlier in before if earlier.path not in paths_now]
    return max(same or gone, key=lambda earlier: earlier.share, default=None)


def _is_new(distance: EagerDistance, earlier: EagerDistance | None) -> bool:
    if earlier is None:
        return True
    if earlier.is_far and earlier.ill_conditioned:  # its distance was luck
        return False
    return distance.share > _NEW_FACTOR * earlier.share


def _others(distances: Sequence[EagerDistance]) -> tuple[str, ...]:
    names = [f"{quote(distance.path)} ({show(distance.share, '%')})" for distance in distances[:_MOST_NAMED]]
    if len(distances) > _MOST_NAMED:
        names.append(f"{len(distances) - _MOST_NAMED} more")
    return (f"Also {listed(names)}.",) if names else ()


def judge(context: CheckContext, check: str) -> Outcomes:
    """Fail each far distance that is new, and warn of the other far ones."""
    now = context.now.distances.get(check)
    if now is None:
        return
    before = context.before.distances.get(check) if context.before else None
    if context.pairing != "against":
        yield from context.newer_than_the_baseline(before)
    known, ill_conditioned = [], []
    for distance in (distance for distance in now if distance.is_far):
        earlier = _earlier(distance, now, before or ())
        if distance.ill_conditioned:
            ill_conditioned.append(distance)
        elif before is None or not _is_new(distance, earlier):
            known.append(distance)
        else:
            was = f"up from {show(earlier.share, '%')}" if earlier else "which is new"
            message = f"Compiled, {quote(distance.path)} lies {show(distance.share, '%')} from eager's value, {was}."
            details = (f"Rounding explains up to {show(distance.limit, '%')}.",)
            yield context.finding(
                check, message, details=details, fix=_FIXES["far"], subject=distance.path, acceptable=True
            )
    if known:
        first, *rest = known
        message = (
            f"Compiled, {quote(first.path)} lies {show(first.share, '%')} from eager's value. "
            f"Rounding explains up to {show(first.limit, '%')}."
        )
        yield context.finding(check, message, severity="warn", details=_others(rest), fix=_FIXES["far"])
    if ill_conditioned:
        first, *rest = ill_conditioned
        message = (
            f"{quote(first.path)} is ill-conditioned, so it could hardly be compared: "
            f"it differs by {show(first.share, '%')}, and rounding alone moves it as far."
        )
        fix = _FIXES["ill-conditioned"] if check == "numerics" else ""
        yield context.finding(check, message, severity="warn", details=_others(rest), fix=fix)


def to_store(new: Distances, old: Distances, checks: Collection[str]) -> Distances:
    """The distances for a baseline. Those of a check stay as they are unless one of them is new or has gone."""
    stored = dict(old)
    for check in new.keys() & set(checks):
        before = old.get(check)
        if before is None or _has_moved(new[check], before) or _has_moved(before, new[check]):
            stored[check] = new[check]
    return stored


def _has_moved(now: Sequence[EagerDistance], before: Sequence[EagerDistance]) -> bool:
    """Whether a distance that matters has doubled. The smaller ones do not repeat from compile to compile."""
    large = (distance for distance in now if _NEW_FACTOR * distance.share > distance.limit)
    return any(_is_new(distance, _earlier(distance, now, before)) for distance in large)
