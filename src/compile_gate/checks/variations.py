"""The `variations` check: holds compiled code to eager on calls that the case does not declare."""

from collections.abc import Iterator
from typing import Any

from compile_gate.checks.shared import value_messages, variation_code, waivers
from compile_gate.checks.shared.check import NEEDED_TO_COMPARE, Canary, Check, Figures, Group
from compile_gate.checks.shared.context import CheckContext, Headline, LookedAt, NotApplicable, Outcomes
from compile_gate.config.checks import Rules
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.results import Finding
from compile_gate.schema.variants import Trait
from compile_gate.schema.variations import (
    UNKNOWN_OPERATOR,
    KnownVariation,
    KnownVariations,
    UnorderedSum,
    Unrepeated,
    Variation,
    VariationResults,
    WrongVariation,
)
from compile_gate.text.wording import listed, quote

_MAX_SHOWN = 3
_FIXES = {
    "weights": (
        "The compiled code keeps its own copy of the weights, as it does under Inductor's `freezing`. "
        "Compile again after they change."
    ),
    "train": "Read `self.training` in the traced code, so that Dynamo guards it.",
    "eval": "Read `self.training` in the traced code, so that Dynamo guards it.",
}
_ACCEPT = "If you never make such a call, `refresh` records it, and it then only warns."


def _evidence(results: VariationResults) -> LookedAt | NotApplicable:
    """Return how many variations ran compiled. One that the guards refused shows nothing."""
    if results.ran_compiled:
        return LookedAt(count=results.ran_compiled, unit="variation")
    if results.reason:
        return NotApplicable(reason=results.reason)
    counts = f"the guards refused {results.refused}, and {results.dropped} could not be compared with eager"
    return NotApplicable(reason=f"no variation ran compiled: {counts}")


def _how_to_repeat(variation: Variation) -> Iterator[str]:
    """Yield the lines that say how to make the call."""
    if variation.kind in ("warm_cache", "cold_cache"):
        yield "To see it, run the declared calls twice in fresh processes, beginning with an empty compile cache."
        return
    yield f"To see it, run this after the declared calls, with the `args` and `kwargs` of call {variation.call + 1}:"
    for earlier in variation.after:
        yield from map(quote, variation_code.statements(earlier))
        if earlier.kind == "size":
            yield "Then, with the declared arguments again:"
    yield from map(quote, variation_code.statements(variation))


def _what_is_wrong(wrong: WrongVariation) -> str:
    """Return what the variation gets wrong, as the rest of a sentence."""
    if wrong.values is None:
        return f"eager runs and the compiled code fails: {wrong.error.rstrip('.')}"
    mismatch = next(value_messages.mismatches(wrong.values, Rules(), eager_only=False))
    return f"{quote(mismatch.path)} {mismatch.message}"


def is_in_baseline(wrong: KnownVariation, before: KnownVariations) -> bool:
    """Whether the baseline has the fault. One that now begins at a far smaller size is new."""
    same_subject = (known for known in before.wrong if known.subject == wrong.subject)
    return any(known.size <= waivers.KNOWN_ERROR.bound * wrong.size for known in same_subject)


def _wrong_variation(context: CheckContext, wrong: WrongVariation, before: KnownVariations | None) -> Finding:
    """Return the finding for a wrong variation. It fails only if the baseline shows that it was right before."""
    variation = wrong.variation
    is_known = before is not None and is_in_baseline(wrong.as_known, before)
    was_tried = before is not None and (before.deep or not variation.compiles)
    fix = _FIXES.get(variation.subject, "")
    if not is_known:
        fix = f"{fix} {_ACCEPT}".lstrip()
    return context.finding(
        "variations",
        "known_variation" if is_known else "wrong_variation",
        f"{variation_code.condition(variation)}, {_what_is_wrong(wrong)}.",
        subject=variation.subject,
        severity=context.rules.variations.severity if was_tried and not is_known else "warn",
        location=wrong.location,
        details=tuple(_how_to_repeat(variation)),
        fix=fix,
        acceptable=not is_known,
    )


def _fixed(context: CheckContext, now: KnownVariations, before: KnownVariations) -> Iterator[Finding]:
    """Note the known faults that this run looked for and did not find."""
    subjects = {wrong.subject for wrong in now.wrong}
    for known in before.wrong:
        if known.subject not in subjects and (now.deep or not known.deep):
            message = (
                f"A variation that was wrong is no longer: {quote(known.subject)}. A `refresh` would hold it to that."
            )
            yield context.finding(
                "variations", "fixed_variation", message, subject=known.subject, severity="info", acceptable=True
            )


def _checkpoints(context: CheckContext, now: KnownVariations, before: KnownVariations | None) -> Iterator[Finding]:
    """Warn of `state_dict` keys that differ from eager's, unless the baseline has them."""
    keys = [key for key in now.checkpoint_keys if before is None or key not in before.checkpoint_keys]
    if not keys:
        return
    names = [quote(key) for key in keys[:_MAX_SHOWN]]
    if len(keys) > _MAX_SHOWN:
        names.append("more")
    fix = ""
    if any(key.endswith("_orig_mod.") for key in keys):
        fix = "Call `module.compile()`, which keeps the keys, in place of assigning `torch.compile(module)`."
    yield context.finding(
        "variations",
        "checkpoint_keys",
        f"The compiled model's `state_dict` has other keys than eager's: {listed(names)}.",
        subject=keys[0],
        severity="warn",
        details=("Its checkpoints do not load into the uncompiled model, and with `strict=False` fail silently.",),
        fix=fix,
        acceptable=True,
    )


def _operator(cause: UnorderedSum) -> str:
    return f"the backward of {quote(cause.operator)}" if cause.backward else quote(cause.operator)


def _repeatability(context: CheckContext, unrepeated: Unrepeated, before: KnownVariations | None) -> Iterator[Finding]:
    """Warn of a value that only eager repeats bit for bit, unless the baseline has every operator that may cause it.

    Most training steps on a GPU have one, so it is only a note where no baseline shows that it is new.
    """
    known = before.unordered_sums if before else ()
    causes = [cause for cause in unrepeated.causes if cause.operator not in known]
    if not causes and (unrepeated.causes or UNKNOWN_OPERATOR in known):
        return
    about: dict[str, Any] = {"subject": UNKNOWN_OPERATOR}
    if causes:
        names = listed([_operator(cause) for cause in causes])
        about = {
            "subject": causes[0].operator,
            "location": causes[0].location,
            "code": causes[0].code,
            "details": (f"Inductor computes {names} with atomic adds, whose order changes from run to run.",),
            "fix": "If runs must repeat, call `torch.use_deterministic_algorithms(True)`.",
        }
    message = f"Eager repeats {quote(unrepeated.path)} bit for bit, and the compiled code does not."
    severity = "warn" if before else "info"
    yield context.finding("variations", "nondeterministic", message, severity=severity, acceptable=True, **about)


def judge(context: CheckContext) -> Outcomes:
    """Report wrong variations, other checkpoint keys and values that do not repeat."""
    now, results, before = context.now.variations, context.now.variation_results, context.baseline.variations
    if now is None or results is None:
        return
    yield _evidence(results)
    yield from context.newer_than_the_baseline(before)
    for wrong in results.wrong:
        yield _wrong_variation(context, wrong, before)
    if before and results.ran_compiled:
        yield from _fixed(context, now, before)
    yield from _checkpoints(context, now, before)
    if results.unrepeated:
        yield from _repeatability(context, results.unrepeated, before)


def headlines(data: BaselineData) -> Iterator[Headline]:
    if data.variations:
        yield Headline(name="wrong variations", value=len(data.variations.wrong))


CHECK = Check(
    name="variations",
    group=Group.RIGHT,
    judge=judge,
    headlines=headlines,
    figures=(Figures("variations"), Figures("variation_results")),
    canaries=(Canary("stale_weights"), Canary("whole_tiles")),
    needs=(Trait.COMPILED, *NEEDED_TO_COMPARE, Trait.NO_RANKS),
)
