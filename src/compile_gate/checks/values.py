"""The five correctness checks: `numerics`, `gradients`, `state`, `randomness` and `layout`.

All of them work from the differences between compiled and eager values that a worker measured.
"""

from collections.abc import Iterator
from functools import partial

from compile_gate.checks.shared import distances, value_messages
from compile_gate.checks.shared.check import (
    NEEDED_TO_COMPARE,
    WRONG,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, LookedAt, NotApplicable, NotMeasured, Outcomes
from compile_gate.schema.finding_kinds import FindingKind
from compile_gate.schema.measurement import BaselineData, Mismatch
from compile_gate.schema.values import Comparison, Tally
from compile_gate.schema.variants import Trait, builder_of
from compile_gate.text.wording import listed, plural, quote

_MAX_SHOWN = 4
_FINDING_KINDS: dict[str, FindingKind] = {
    "differs": "wrong_value",
    "nonfinite": "nonfinite",
    "masked": "masked",
    "verify": "verify_failed",
    "aligned": "wrong_when_aligned",
    "frozen": "frozen_randomness",
    "merged": "merged_randomness",
    "skewed": "wrong_distribution",
    "slope": "wrong_slope",
    "lost": "lost_side_effect",
    "aliased": "aliased",
    "strides": "other_strides",
    "requires_grad": "other_requires_grad",
}
_FIXES = {
    "nonfinite": "If that is meant, set `allow_nonfinite = true` in the rule.",
    "masked": "If that is a mask, set `allow_nonfinite = true` in the rule.",
    "frozen": "Draw in each call, and not once while the graph is traced or captured.",
    "merged": "Draw with torch's own random operators: identical calls of a custom op may be merged into one.",
    "slope": "The backward does not use the forward's random numbers, or is wrong in another way.",
    "lost": "Change it outside the compiled code, or keep it in a buffer.",
    "aliased": "A later write to either changes both. Clone the output outside the compiled code.",
    "aligned": "That build has faults of its own. Check the same code without randomness, as in eval mode.",
}


def _sentence(mismatch: Mismatch) -> str:
    if mismatch.kind == "verify":
        return f"{mismatch.where} failed: {mismatch.message}."
    return f"{mismatch.where} {mismatch.message}."


def _why_no_outputs(comparison: Comparison, eager_only: bool) -> NotMeasured | NotApplicable:
    """Return why no output was compared, as either not applicable or not measured."""
    if comparison.outputs_picked:
        return NotMeasured(
            reason="`compare` picks nothing from the outputs", fix="Return the tensors to compare from it."
        )
    if eager_only:
        return NotApplicable(reason="the calls return nothing")
    if comparison.unlisted_state:
        names = listed([quote(path) for path in comparison.unlisted_state])
        reason = f"the calls return nothing, and they change tensors that are not compared ({names})"
        return NotMeasured(reason=reason, fix="List what holds those tensors in `state=`.")
    if comparison.changed_state:
        return NotApplicable(reason="the calls return nothing, and `state` compares what they change")
    fix = "Return a result, or list what the calls change in `state=`."
    return NotMeasured(reason="the calls return nothing, and change no state that the gate compares", fix=fix)


def _why_no_gradients(context: CheckContext, comparison: Comparison) -> NotMeasured | NotApplicable:
    """Return why no gradient was compared, as either not applicable or not measured."""
    if comparison.gradients_named_apart:
        return NotMeasured(
            reason="the gradients have other names in the compiled build", fix="List the model in `state=`."
        )
    if comparison.gradients_out_of_sight:
        return NotApplicable(reason="the factory set the gradients, or a graph captured by hand computes them")
    if context.now.is_region:
        return NotApplicable(reason="no output of the region requires grad")
    fix = "Return an output that requires grad, or drop `grad=True`."
    return NotMeasured(reason="`grad=True` gave no gradient", fix=fix)


def _what_was_compared(context: CheckContext, check: str, comparison: Comparison, eager_only: bool) -> Outcomes:
    """Yield how many values the check compared, or why it compared none."""
    tally = comparison.tallies.get(check, Tally())
    if check == "randomness":
        if comparison.draws or any(difference.kind == "frozen" for difference in comparison.differences):
            yield LookedAt(count=tally.compared, unit="value")
        else:
            yield NotApplicable(reason="the workload draws no random numbers")
        return
    if check == "layout":
        if tally.compared:
            yield LookedAt(count=tally.compared, unit="output")
        else:
            yield NotApplicable(reason="the calls return no tensors")
        return
    if tally.random and "randomness" not in context.checks:
        reason = f"{plural(tally.random, 'random value')} can only be judged by `randomness`, which is left out"
        yield NotMeasured(
            reason=reason, fix="Let `randomness` run, or take the randomness out, as with `model.eval()`."
        )
    if tally.compared or tally.sloped:
        yield LookedAt(count=tally.compared + tally.sloped, unit="value")
    elif tally.random:
        yield NotApplicable(reason="all of its values are random, so `randomness` judges them")
    elif check == "state":
        yield NotApplicable(reason="the workload has neither state nor tensors as inputs")
    elif check == "gradients":
        yield _why_no_gradients(context, comparison)
    elif not any(difference.kind == "opaque" for difference in comparison.differences):
        yield _why_no_outputs(comparison, eager_only)


def _details(kind: str, rest: list[Mismatch], comparison: Comparison) -> tuple[str, ...]:
    """Return the details of a finding: a likely cause, or the other mismatches of the same kind."""
    if kind == "differs" and comparison.other_start:
        why = "already differed before the first call, so the factory may not follow the gate's seed"
        return (f"{quote(comparison.other_start.path)} {why}.",)
    if kind == "verify" or not rest:
        return tuple(map(_sentence, rest))
    places = [other.where for other in rest[:_MAX_SHOWN]]
    if len(rest) > _MAX_SHOWN:
        places.append("and more")
    return (f"Also {', '.join(places)}.",)


def judge(context: CheckContext, check: str) -> Outcomes:
    """Yield one finding for each kind of mismatch that belongs to `check`."""
    comparison = context.now.values
    if comparison is None:
        return
    eager_only = Trait.COMPILED not in builder_of(context.now.definition).traits
    yield from _what_was_compared(context, check, comparison, eager_only)
    yield from distances.judge(context, check)
    groups: dict[str, list[Mismatch]] = {}
    for mismatch in value_messages.mismatches(comparison, context.rules, eager_only):
        if mismatch.check == check:
            groups.setdefault(mismatch.kind, []).append(mismatch)
    if "opaque" in groups:
        opaque = groups.pop("opaque")[0]
        yield NotMeasured(reason=f"{opaque.where} {opaque.message}", fix="Pick the tensors to compare with `compare=`.")
    only_warn = ["aligned", "strides", "requires_grad"]
    allow_nonfinite = getattr(context.rules.of(check), "allow_nonfinite", None)
    if allow_nonfinite is None:
        only_warn.append("masked")
    elif allow_nonfinite:
        groups.pop("nonfinite", None)
        groups.pop("masked", None)
    if groups.keys() - {"aligned", "masked"} or any(difference.slopes for difference in comparison.differences):
        groups.pop("aligned", None)  # the ordinary compiled build already shows the fault
    for kind, (first, *rest) in groups.items():
        message = _sentence(first)
        if kind == "aligned":
            message = f"With random numbers aligned to eager's, {message}"
        fix = first.fix or _FIXES.get(kind, "")
        if fix == value_messages.TOLERANCE_FIX and any(other.fix != fix for other in rest):
            fix = ""  # a tolerance would not cover the other values
        yield context.finding(
            check,
            _FINDING_KINDS[kind],
            message,
            subject=first.path,
            location=first.location,
            details=_details(kind, rest, comparison),
            fix=fix,
            severity="warn" if kind in only_warn else context.rules.of(check).severity,
        )


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the largest distance from eager that is far beyond rounding, leaving out ill-conditioned values."""
    if not data.distances:
        return
    shares = [0.0]
    for of_a_check in data.distances.values():
        shares += [distance.share for distance in of_a_check if distance.is_far and not distance.ill_conditioned]
    yield Headline(name="distance from eager beyond rounding", value=max(shares), unit="%")


_VALUES = Figures("values")
NUMERICS = Check(
    name="numerics",
    group=Group.RIGHT,
    judge=partial(judge, check="numerics"),
    headlines=headlines,
    figures=(_VALUES,),
    canaries=(WRONG,),
    needs=(Trait.VALUES, Trait.REAL_RANKS, Trait.EAGER_SIDE),
    explains=("gradients", "state", "randomness", "recompiles"),
)
GRADIENTS = Check(
    name="gradients",
    group=Group.RIGHT,
    judge=partial(judge, check="gradients"),
    figures=(_VALUES,),
    canaries=(WRONG, Canary("redrawn")),
    needs=(*NEEDED_TO_COMPARE, Trait.GRADIENTS),
    explains=("state",),
)
STATE = Check(
    name="state",
    group=Group.RIGHT,
    judge=partial(judge, check="state"),
    figures=(_VALUES,),
    canaries=(WRONG, Canary("forgetful")),
    needs=NEEDED_TO_COMPARE,
)
RANDOMNESS = Check(
    name="randomness",
    group=Group.RIGHT,
    judge=partial(judge, check="randomness"),
    figures=(_VALUES,),
    canaries=(Canary("frozen"), Canary("frozen_private")),
    needs=(Trait.COMPILED, *NEEDED_TO_COMPARE),
    explains=("gradients", "state"),
)
LAYOUT = Check(
    name="layout",
    group=Group.RIGHT,
    judge=partial(judge, check="layout"),
    figures=(_VALUES,),
    canaries=(Canary("aliased"), Canary("transposed", warns=True)),
    needs=(Trait.COMPILED, Trait.TORCH_KERNELS, *NEEDED_TO_COMPARE),
)
