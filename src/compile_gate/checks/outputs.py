"""The `outputs` check: tests whether the eager build still computes what it did for the baseline."""

import math
from collections.abc import Iterator, Sequence

from compile_gate.checks.shared import printed_numbers, waivers
from compile_gate.checks.shared.check import (
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, LookedAt, NotApplicable, Outcomes
from compile_gate.schema.measurement import BaselineData, Outputs, OutputSketch
from compile_gate.schema.values import rtol_of
from compile_gate.schema.variants import Trait
from compile_gate.text.quantities import show
from compile_gate.text.wording import listed, quote

# Ten times the error that reordered float32 sums cause in a deep model, and a tenth of the smallest reported bugs.
_LEAST_TOLERANCE = 1e-3
# The tolerance is this many times the measured rounding error. A sketch overestimates a change more than twofold about
# once in a thousand times, and two roundings of one computation differ up to 1.4 times as much as compiled and eager.
_ROUNDING_MULTIPLE = 4
# The waiver for output rounding is cut to this for float16 and TF32, which round eight times as finely as bfloat16.
_MOST_FINE_ROUNDING = 0.04
_ATOL = 1e-6  # the error left when float32 values near 1 cancel
_FINGERPRINT_TOLERANCE = 0.01  # fingerprints of inputs or weights that are this close count as equal
_MAX_SHOWN = 3


def _dtypes_in_use(data: BaselineData) -> Iterator[str]:
    """Yield the dtypes that a case is known to compute in."""
    if data.outputs:
        yield data.outputs.dtype
    if data.flops and data.flops.by_dtype:
        yield from data.flops.by_dtype


def _tolerance(context: CheckContext, now: OutputSketch, before: OutputSketch) -> float:
    """Return the relative tolerance for one output: the rule's, or else what rounding in its dtypes can explain."""
    if context.rules.outputs.tolerance is not None:
        return context.rules.outputs.tolerance
    dtypes = [now.dtype, before.dtype, *_dtypes_in_use(context.now), *_dtypes_in_use(context.baseline)]
    rtol = max(map(rtol_of, dtypes))
    if not rtol_of(now.dtype):  # integers: near ties may go either way, and then some elements change entirely
        return min(math.sqrt(10 * rtol), waivers.INTEGER_OUTPUT_TIES.bound)
    measured = [sketch.rounding for sketch in (now, before) if sketch.rounding is not None]
    # Rounding adds up through the layers, by an amount that is not known unless it was measured.
    assumed = 2 * rtol if measured or now.steps else 10 * rtol
    rounding = max(_LEAST_TOLERANCE, assumed, _ROUNDING_MULTIPLE * max(measured, default=0))
    if rtol >= rtol_of("bfloat16"):
        return min(rounding, waivers.OUTPUT_ROUNDING.bound)
    return min(rounding, _MOST_FINE_ROUNDING)


def _rms(numbers: tuple[float, ...] | list[float]) -> float:
    return math.hypot(*numbers) / math.sqrt(len(numbers) or 1)


def _same_size(now: OutputSketch, before: OutputSketch) -> bool:
    """Whether two sketches cover as many elements, steps and sums, so that they can be compared."""
    return (now.elements, len(now.steps), len(now.sums)) == (before.elements, len(before.steps), len(before.sums))


def _describe_change(context: CheckContext, now: OutputSketch, before: OutputSketch) -> str | None:
    """Return how an output changed, as the rest of a sentence, or None if it is within its tolerance."""
    if not _same_size(now, before):
        return f"has {now.elements:,} elements in a pass, where it had {before.elements:,}"
    tolerance = _tolerance(context, now, before)
    for index, (value_now, value_before) in enumerate(zip(now.steps, before.steps, strict=True)):
        size = abs(value_before) + 0.1 * printed_numbers.typical_size([abs(value) for value in before.steps])
        # A script that now prints fewer digits than it did cannot widen its own tolerance by much.
        resolution = min(now.resolution, max(before.resolution, _MOST_FINE_ROUNDING * size))
        if abs(value_now - value_before) > tolerance * size + _ATOL + 1.01 * resolution:
            moved = f"went from {value_before:.6g} to {value_now:.6g}"
            if now.elements <= 1:
                return moved
            step = round(index * (now.elements - 1) / max(len(now.steps) - 1, 1)) + 1  # only some steps are stored
            return f"{moved} in step {step}"
    change = max(_rms([new - old for new, old in zip(now.sums, before.sums, strict=True)]), abs(now.rms - before.rms))
    if change > tolerance * before.rms + _ATOL * min(1, 1000 * before.rms or 1):
        amount = f"{show(change / before.rms, '%')} of its size" if before.rms else f"{change:.3g}"
        return f"moved by about {amount} (its RMS went from {before.rms:.4g} to {now.rms:.4g})"
    return None


def _first_equal(context: CheckContext, old: OutputSketch, candidates: Sequence[OutputSketch]) -> OutputSketch | None:
    """Return the first candidate that matches the old output within its tolerance, or None."""
    return next((new for new in candidates if not _describe_change(context, new, old)), None)


def _changes(context: CheckContext, now: Outputs, before: Outputs) -> Iterator[str]:
    """Yield a sentence for each output that changed.

    An output counts as renamed, and not as changed, if its name is gone and a new name holds the same value.
    """
    by_path = {sketch.path: sketch for sketch in now.sketches}
    old_paths = {sketch.path for sketch in before.sketches}
    newly_named = [sketch for sketch in now.sketches if sketch.path not in old_paths]
    for old in before.sketches:
        if old.path not in by_path:
            renamed = _first_equal(context, old, newly_named)
            if renamed:
                newly_named.remove(renamed)
            else:
                yield f"{quote(old.path)} is no longer returned."
            continue
        how = _describe_change(context, by_path[old.path], old)
        if how is None:
            continue
        sentence = f"{quote(old.path)} {how}."
        holder = _first_equal(context, old, now.sketches)
        if holder:
            sentence += f" Its earlier value is now in {quote(holder.path)}."
        yield sentence


def changed_starts(now: Outputs, before: Outputs) -> list[str]:
    """Return which of the inputs, the initial weights and the random numbers differ from the baseline's."""

    def differ(ours: tuple[float, ...], theirs: tuple[float, ...]) -> bool:
        return any(abs(new - old) > _FINGERPRINT_TOLERANCE for new, old in zip(ours, theirs, strict=False))

    causes = {
        "inputs": differ(now.inputs, before.inputs),
        "initial weights": differ(now.weights, before.weights),
        "random numbers": bool(now.draws and before.draws) and now.draws != before.draws,
    }
    return [name for name, changed in causes.items() if changed]


def judge(context: CheckContext) -> Outcomes:
    """Report eager outputs that changed since the baseline.

    This only warns if the inputs, the initial weights or the random numbers changed too.
    """
    now, before = context.now.outputs, context.baseline.outputs
    if now is None:
        return
    if now.sketches:
        yield LookedAt(count=len(now.sketches), unit="output")
    else:
        yield NotApplicable(reason="the calls return no numbers")
    yield from context.newer_than_the_baseline(before)
    if before is None:
        return
    changes = list(_changes(context, now, before))
    if not changes:
        return
    causes = changed_starts(now, before)
    if causes:
        message = f"The case's {listed(causes)} changed, so its outputs cannot be compared with the earlier ones."
        yield context.finding("outputs", "other_start", message, severity="warn", acceptable=True)
        return
    first, *rest = changes
    if len(rest) > _MAX_SHOWN:
        rest[_MAX_SHOWN:] = [f"And {len(rest) - _MAX_SHOWN} more."]
    message = f"Eager computes something else: {first}"
    yield context.finding("outputs", "outputs_changed", message, details=tuple(rest), acceptable=True)


CHECK = Check(
    name="outputs",
    group=Group.RESULTS,
    judge=judge,
    figures=(Figures("outputs", "probes.outputs:read", from_eager=True),),
    canaries=(Canary("rescaled", warns=True),),
    needs=(Trait.VALUES, Trait.REAL_RANKS, Trait.OWN_PROCESS),
)
