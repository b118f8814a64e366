"""`outputs`: whether the eager build still computes what it did."""

import math
from collections.abc import Iterator

from compile_gate.judge.evidence import Evidence, Headline, LookedAt, NotApplicable, Outcomes
from compile_gate.records.measurement import Facts, Outputs, OutputSketch
from compile_gate.records.quantities import show
from compile_gate.records.values import rtol_of
from compile_gate.records.wording import listed, quote

# Ten times what reordered float32 sums do to a deep model, and a tenth of the smallest faults that people report.
_LEAST_TOLERANCE = 1e-3
# A sketch's estimate of a change is more than twice too high about once in a thousand times, and two roundings of one
# computation lie up to 1.4 times as far apart as the compiled build does from eager.
_ROUNDINGS = 4
_ATOL = 1e-6  # what cancellation leaves of values near 1 in float32
_SAME_MARK = 0.01
_SHOWN = 3


def _tolerance(evidence: Evidence, now: OutputSketch, before: OutputSketch) -> float:
    if (stated := evidence.rules.outputs.tolerance) is not None:
        return stated
    sides = [facts for facts in (evidence.now, evidence.before) if facts]
    dtypes = [now.dtype, before.dtype, *(facts.outputs.dtype for facts in sides if facts.outputs)]
    dtypes += [dtype for facts in sides if facts.flops for dtype in facts.flops.by_dtype or ()]
    rtol = max(map(rtol_of, dtypes))
    if not rtol_of(now.dtype):  # a near tie may fall either way, and changes a share of the elements by all their size
        return math.sqrt(10 * rtol)
    measured = [each.rounding for each in (now, before) if each.rounding is not None]
    # Rounding adds up through the layers, by an amount that is not known unless it was measured.
    assumed = 2 * rtol if measured or now.steps else 10 * rtol
    return max(_LEAST_TOLERANCE, assumed, _ROUNDINGS * max(measured, default=0))


def _rms(numbers: tuple[float, ...] | list[float]) -> float:
    return math.hypot(*numbers) / math.sqrt(len(numbers) or 1)


def _has_the_form(now: OutputSketch, before: OutputSketch) -> bool:
    return (now.elements, len(now.steps), len(now.sums)) == (before.elements, len(before.steps), len(before.sums))


def _moved(evidence: Evidence, now: OutputSketch, before: OutputSketch) -> str | None:
    """How it moved beyond its tolerance, as the rest of a sentence."""
    if not _has_the_form(now, before):
        return f"has {now.elements:,} elements in a pass, where it had {before.elements:,}"
    tolerance = _tolerance(evidence, now, before)
    for index, (ours, theirs) in enumerate(zip(now.steps, before.steps, strict=True)):
        if abs(ours - theirs) > tolerance * (abs(theirs) + 0.1 * _rms(before.steps)) + _ATOL + 1.01 * now.resolution:
            step = round(index * (now.elements - 1) / max(len(now.steps) - 1, 1)) + 1
            return f"went from {theirs:.6g} to {ours:.6g}" + (f" in step {step}" if now.elements > 1 else "")
    change = max(_rms([a - b for a, b in zip(now.sums, before.sums, strict=True)]), abs(now.rms - before.rms))
    if change > tolerance * before.rms + _ATOL * min(1, 1000 * before.rms or 1):
        amount = f"{show(change / before.rms, '%')} of its size" if before.rms else f"{change:.3g}"
        return f"moved by about {amount} (its RMS went from {before.rms:.4g} to {now.rms:.4g})"
    return None


def _changes(evidence: Evidence, now: Outputs, before: Outputs) -> Iterator[str]:
    """An output that only has another name, or another place among the others, has not changed."""
    by_path = {sketch.path: sketch for sketch in now.sketches}
    for old in before.sketches:
        if all(_moved(evidence, new, old) for new in now.sketches):
            how = _moved(evidence, by_path[old.path], old) if old.path in by_path else "is no longer returned"
            yield f"{quote(old.path)} {how}."


def changed_starts(now: Outputs, before: Outputs) -> list[str]:
    """Which of the things that the outputs are computed from have changed."""

    def differ(ours: tuple[float, ...], theirs: tuple[float, ...]) -> bool:
        return any(abs(a - b) > _SAME_MARK for a, b in zip(ours, theirs, strict=False))

    causes = {
        "inputs": differ(now.inputs, before.inputs),
        "initial weights": differ(now.weights, before.weights),
        "random numbers": bool(now.draws and before.draws) and now.draws != before.draws,
    }
    return [name for name, changed in causes.items() if changed]


def judge(evidence: Evidence, check: str) -> Outcomes:
    now, before = evidence.now.outputs, evidence.before.outputs if evidence.before else None
    if now is None:
        return
    nothing = NotApplicable(reason="the calls return no numbers")
    yield LookedAt(count=len(now.sketches), unit="output") if now.sketches else nothing
    yield from evidence.newer_than_the_baseline(before)
    if before is None or not (changes := list(_changes(evidence, now, before))):
        return
    if causes := changed_starts(now, before):
        message = f"The case's {listed(causes)} changed, so its outputs cannot be compared with the earlier ones."
        yield evidence.finding(check, message, severity="warn", acceptable=True)
        return
    first, *rest = changes
    yield evidence.finding(
        check, f"Eager computes something else: {first}", details=tuple(rest[:_SHOWN]), acceptable=True
    )


def headlines(facts: Facts) -> Iterator[Headline]:
    yield from ()  # no direction of change is the worse one
