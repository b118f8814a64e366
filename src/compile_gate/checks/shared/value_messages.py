"""Puts differences between values into words. This is the last step: no decision depends on the wording."""

import math
from collections.abc import Iterator
from statistics import median

from compile_gate.checks.shared import rounding
from compile_gate.config.checks import Rules
from compile_gate.schema.measurement import Mismatch, MismatchKind, When
from compile_gate.schema.values import Comparison, Difference, DifferenceKind, Place, Slopes, WrongElements
from compile_gate.text.wording import plural, quote

_MISMATCH_KINDS: dict[DifferenceKind, MismatchKind] = {
    "form": "differs",
    "elements": "differs",
    "written": "differs",
    "nonfinite": "nonfinite",
    "masked": "masked",
    "opaque": "opaque",
    "unrepeated": "unrepeated",
    "aligned": "aligned",
    "frozen": "frozen",
    "partly_frozen": "frozen",
    "merged": "merged",
    "slope": "slope",
    "lost": "lost",
    "aliased": "aliased",
    "strides": "strides",
    "requires_grad": "requires_grad",
}
_SMALL_ERROR = 0.01  # of the values' RMS
_SMALL_LARGEST_ERROR = 0.05  # of the same; the largest of many rounding errors is a few times their RMS
TOLERANCE_FIX = "The error is small beside the values. If you can accept it, set `atol` and `rtol` in the rule."
_STATISTICS = {"element_mean": "has an element that averages", "mean": "averages", "spread": "has a spread of"}


def describe_when(when: When | None) -> str:
    """Return a phrase for when an event happened, such as "call 2 of pass 3"."""
    if when is None:
        return "a timed pass"
    if when.call is None:
        return "the factory"
    if when.pass_index:
        return f"call {when.call + 1} of pass {when.pass_index + 1}"
    return f"call {when.call + 1}"


def describe_place(place: Place) -> str:
    """Return a phrase that names a value and its call, such as "`output` of call 1"."""
    if place.printed and place.call is not None:
        return f"{quote(place.path)} in step {place.call + 1}"
    if place.call is None:
        when = "after the last call"
    elif place.check == "state":
        when = f"after call {place.call + 1}"
    else:
        when = f"of call {place.call + 1}"
    if place.pass_index:
        when += f" (pass {place.pass_index + 1})"
    return f"{quote(place.path)} {when}"


def _describe_elements(elements: WrongElements) -> str:
    """Return how many elements differ and which is the worst, as the rest of a sentence."""
    pair = f"{elements.worst_compiled} compiled and {elements.worst_eager} eager"
    if not elements.worst_index:
        return f"is {pair}"
    size = "by NaN or Inf" if elements.largest_error is None else f"by up to {elements.largest_error:.3g}"
    if elements.block > 1:
        share = f"{elements.wrong:,} of {elements.total:,} blocks of {elements.block:,} elements"
        return f"differs in {share}, {size}: most in the block that begins at {list(elements.worst_index)}"
    share = f"{elements.wrong:,} of {elements.total:,} elements"
    return f"differs in {share}, {size}: at {list(elements.worst_index)} it is {pair}"


def _describe_reference(elements: WrongElements, comparison: Comparison) -> str:
    """Return what the reference showed, as a further sentence with a leading ". ", or "" if there is nothing to add."""
    reference, dtype = rounding.usable_reference(elements, comparison), comparison.reference_dtype
    if reference is None:
        if comparison.reference_problem:
            return f". No reference: {comparison.reference_problem}"
        return ""
    if rounding.started_elsewhere(elements, comparison):
        return ""
    if rounding.computed_something_else(reference):
        return f". In {dtype} the code gives something else again"
    scale = reference.compiled.scale_error
    if (
        rounding.is_rescaled(elements, reference, comparison)
        and abs(scale) * reference.reference_rms > 0.9 * reference.compiled.rms
    ):
        return f". On the whole it is {1 + scale:.3g} times what {dtype} gives"
    ratio = rounding.excess_error(elements, reference, comparison) or 0
    times = f"{ratio:,.0f}" if ratio < 1000 else "over 1,000"
    return f". Against {dtype} the error is {times} times eager's"


def _describe_change(change: tuple[str, ...]) -> str:
    """Return how a Python value changed during a pass, as the rest of a sentence."""
    before, after = map(quote, change)
    return f"stayed {after}" if before == after else f"went from {before} to {after}"


def _describe_slopes(slopes: Slopes) -> str:
    """Return how a gradient disagrees with its forward, as the rest of a sentence."""
    others = ""
    if slopes.tensors > 1:
        others = f", with the next {plural(slopes.tensors - 1, 'gradient')},"
    ratio = median(trial.ratio for trial in slopes.compiled)
    return (
        f"disagrees{others} with the compiled build's own forward: a step along it changes the result by "
        f"{ratio:.2f} times what it predicts. Eager's agrees"
    )


def _describe_partner(difference: Difference, partner: Place) -> str:
    """Return with which other value this one shares its memory or its random numbers, as the rest of a sentence."""
    if difference.kind == "aliased":
        is_of_another_call = partner.call is not None and partner.call != difference.place.call
        other = describe_place(partner) if is_of_another_call else quote(partner.path)
        return f"shares its memory with {other}, and eager's does not"
    other = "other elements of its own" if partner == difference.place else describe_place(partner)
    return f"gets the same random numbers as {other}, where eager draws them apart"


def _describe_nonfinite(difference: Difference, eager_only: bool) -> str:
    """Return how many elements are NaN or infinite, as the rest of a sentence."""
    what = "-Inf" if difference.kind == "masked" else "NaN or Inf"
    text = f"holds {difference.compiled_nonfinite:,} {what}"
    if eager_only:
        return text
    if difference.eager_nonfinite:
        return f"{text}, as in eager"
    return f"{text} where eager has none"


def _what_differs(difference: Difference, comparison: Comparison, rules: Rules, eager_only: bool) -> str:
    """Return how a value differs from eager's, as the rest of a sentence that begins with its name."""
    kind, compiled, eager = difference.kind, difference.compiled_form, difference.eager_form
    if difference.elements:
        text = _describe_elements(difference.elements)
        if kind != "aligned" and not rounding.is_final(difference, rules):
            text += _describe_reference(difference.elements, comparison)
        return text
    if difference.statistic:
        statistic = difference.statistic
        return f"{_STATISTICS[kind]} {statistic.compiled:.4g} compiled and {statistic.eager:.4g} eager"
    if difference.slopes:
        return _describe_slopes(difference.slopes)
    if kind == "lost":
        compiled_change = _describe_change(difference.compiled_change)
        eager_change = _describe_change(difference.eager_change)
        return f"{eager_change} in eager, and {compiled_change} when compiled"
    if kind in ("strides", "requires_grad"):
        return f"has {quote(f'{kind}={compiled}')} compiled and {quote(eager)} eager"
    if difference.partner:
        return _describe_partner(difference, difference.partner)
    if kind == "form" and compiled and eager:
        return f"is {quote(compiled)} compiled and {quote(eager)} eager"
    if kind in ("nonfinite", "masked"):
        return _describe_nonfinite(difference, eager_only)
    return {
        "form": f"exists only in the {'compiled' if compiled else 'eager'} build",
        "written": "is changed by the compiled build, and left alone by eager",
        "opaque": f"is a {quote(eager)}, which the gate cannot look into",
        "unrepeated": "changes from one pass to the next, although eager repeats it exactly",
        "frozen": "is the same in every pass, where eager draws afresh",
        "partly_frozen": f"has elements that are the same in all {comparison.draws} passes, where eager draws afresh",
        "thawed": "is random when compiled, and not in eager",
    }[kind]


def _may_be_precision(elements: WrongElements) -> bool:
    """Whether every error is small. A few large ones, or an element that became zero, show that something is lost."""
    assert elements.largest_error is not None
    is_lost = "float" not in elements.dtype or not elements.worst_compiled.strip("-0.")
    return not is_lost and elements.largest_error <= _SMALL_LARGEST_ERROR * elements.eager_rms * math.sqrt(
        elements.block
    )


def _fix(difference: Difference, comparison: Comparison, rules: Rules) -> str:
    """Return advice if the difference itself points to a fix, or else "". Most show nothing of their cause."""
    elements = difference.elements
    if difference.kind == "written":
        return "If the compiled build must write there, let it write to a copy."
    if difference.kind == "form" and difference.place.check == "gradients" and difference.compiled_form == "None":
        return "No gradient reaches it in the compiled build: its path to the output is detached there."
    if difference.kind != "elements" or not elements or elements.largest_error is None or comparison.other_start:
        return ""
    if rounding.is_final(difference, rules):
        return ""
    if elements.error_rms > _SMALL_ERROR * elements.eager_rms:
        return ""
    if comparison.tf32_when_compiled:
        return (
            "Only the compiled build has TF32 turned on. To compare like with like, call "
            '`torch.set_float32_matmul_precision("high")` in the factory for both builds.'
        )
    if not _may_be_precision(elements):
        return ""
    return TOLERANCE_FIX


def check_of(difference: Difference) -> str:
    """Return the name of the check that reports a difference."""
    kind = _MISMATCH_KINDS.get(difference.kind, "skewed")
    if kind == "unrepeated":
        return "recompiles"
    if kind in ("aligned", "frozen", "merged", "skewed"):
        return "randomness"
    return difference.place.check


def mismatches(comparison: Comparison, rules: Rules, eager_only: bool) -> Iterator[Mismatch]:
    """Yield each failure of `verify` and each real difference, in words and under the check that it belongs to."""
    for failure in comparison.refutations:
        where = f"`verify` on pass {failure.pass_index + 1} of the {failure.build}"
        yield Mismatch(
            check="numerics", kind="verify", where=where, message=quote(failure.error), location=failure.location
        )
    for difference in rounding.real_differences(comparison, rules).differences:
        kind = _MISMATCH_KINDS.get(difference.kind, "skewed")
        if kind == "nonfinite" and not difference.eager_nonfinite:
            kind = "differs"
        yield Mismatch(
            check=check_of(difference),
            path=difference.place.path,
            kind=kind,
            where=describe_place(difference.place),
            message=_what_differs(difference, comparison, rules, eager_only),
            fix=_fix(difference, comparison, rules),
        )
