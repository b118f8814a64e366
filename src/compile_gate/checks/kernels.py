"""The `kernels` check: counts the kernels that a call runs, and on CUDA the launches that they take."""

from collections.abc import Iterator

from compile_gate.checks.plugin_checks import REFRESH_IF_MEANT
from compile_gate.checks.shared import autotuning
from compile_gate.checks.shared.amounts import Amount, diff
from compile_gate.checks.shared.check import (
    EAGER_PROFILE,
    GRAPH_SIZE,
    NEEDED_TO_REPLAY,
    PROFILE,
    SHARES,
    TIME_CHECKS,
    WASTEFUL,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, LookedAt, NotApplicable, NotMeasured, Outcomes
from compile_gate.schema.measurement import BaselineData, Kernels
from compile_gate.schema.variants import Trait
from compile_gate.text.wording import quote

_TORCH_OP_PREFIXES = ("aten::", "prims::", "inductor::", "mkl", "onednn::", "quantized::", "c10d", "_c10d")


def _compare_count(context: CheckContext, count: Amount, details: tuple[str, ...] = (), fix: str = "") -> Outcomes:
    """Compare one count with the baseline's. A rise only warns if the autotuner can explain it."""
    if context.before and autotuning.explains_kernels(context.now, context.before, count.factor):
        return count.judge(context, details=details, severity="warn", fix=autotuning.EXPLANATION)
    return count.judge(context, details=details, fix=fix)


def _fix(now: Kernels, before: Kernels | None) -> str:
    """Return advice if a custom operator runs more often, or else "". No other cause shows in the kernels' names."""
    if before is None:
        return ""
    for name, count in now.families.items():
        is_custom = "::" in name and not name.startswith(_TORCH_OP_PREFIXES)
        if is_custom and count > before.families.get(name, 0):
            return f"Inductor cannot fuse across the custom op {quote(name)}: write it with torch's operators."
    return ""


def judge(context: CheckContext) -> Outcomes:
    """Compare the kernels and launches of a call with the baseline's, and the kernels with their budget."""
    now, before, rule = context.now.kernels, context.baseline.kernels, context.rules.kernels
    if now is None:
        return
    is_torch = Trait.TORCH_KERNELS in context.now.traits
    if not is_torch and not now.per_call:
        yield NotApplicable(reason="its builder counts no nodes")
        if before and before.per_call and not context.refreshing:
            yield NotMeasured(reason="its builder no longer counts nodes", fix=REFRESH_IF_MEANT, is_error=True)
        return
    noun = "kernel" if is_torch else "node"
    if now.per_call:
        yield LookedAt(count=round(now.per_call * context.now.calls), unit=noun)
    elif context.now.is_region:  # a script may well compile a function that only makes views
        yield LookedAt(count=context.now.calls, unit="call")
    else:
        yield NotMeasured(
            reason="the calls ran nothing on the device", fix="Put the model and its inputs on `ctx.device`."
        )
    yield from context.unrecorded("kernels", before)
    moved = diff(before.families, now.families) if before else ()
    count = Amount(
        "kernels",
        f"{noun}s",
        now.per_call,
        before.per_call if before else None,
        rule.tolerance,
        rule.floor,
        most=rule.max,
        stands_in_for_time=True,
    )
    yield from _compare_count(context, count, moved, _fix(now, before))
    if now.launches_per_call is not None:
        earlier = before.launches_per_call if before else None
        launches = Amount(
            "kernels", "launches", now.launches_per_call, earlier, rule.tolerance, rule.floor, stands_in_for_time=True
        )
        yield from _compare_count(context, launches)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the kernels of a call, and on CUDA its launches."""
    if data.kernels:
        yield Headline(name="kernels", value=data.kernels.per_call)
        if data.kernels.launches_per_call is not None:
            yield Headline(name="launches", value=data.kernels.launches_per_call)


CHECK = Check(
    name="kernels",
    group=Group.COST,
    judge=judge,
    headlines=headlines,
    figures=(Figures("kernels", "probes.kernels:read"), PROFILE, EAGER_PROFILE, GRAPH_SIZE, SHARES),
    canaries=(WASTEFUL, Canary("unfused")),
    needs=NEEDED_TO_REPLAY,
    explains=("host_work", "memory", *TIME_CHECKS),
    one_story=True,
)
