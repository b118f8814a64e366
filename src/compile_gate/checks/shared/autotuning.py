"""Whether two measurements are of the same program, and what Inductor's autotuner can then explain."""

import math
import re
from collections.abc import Callable

from compile_gate.checks.shared import waivers
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.results import Program

# The software that makes or supplies the kernels among which the autotuner chooses.
_MAKES_KERNELS = re.compile(r"(?i)^(torch|cuda)$|triton|cudnn|cublas|cutlass")
_HAS_BLOCK_SIZES = re.compile(r"triton_(poi|per|red)_")
# The kernels that another choice can replace or resize: Inductor's, and the libraries' for products and convolutions.
# CUTLASS calls its own `Kernel`, `Kernel2` or `device_kernel`.
_MAY_BE_CHOSEN = re.compile(
    r"(?i)^triton_|^(device_)?kernel\d*$|gemm|gemv|nvjet|xmma|cutlass|cublas|splitk|conv|cudnn|[dw]grad|nhwc|nchw"
)


def compare(now: BaselineData, before: BaselineData | None) -> Program | None:
    """None if either lacks the hashes, as older baselines and eager-only cases do."""
    ours, theirs = now.compile_cost, before.compile_cost if before else None
    if not (ours and theirs and ours.graph_hash and theirs.graph_hash):
        return None
    others = zip(now.other_ranks, before.other_ranks if before else (), strict=False)
    if ours.graph_hash != theirs.graph_hash or any(compare(*pair) == "other graph" for pair in others):
        return "other graph"
    return "same graph" if ours.code_hash == theirs.code_hash else "same graph, other tuning"


def _same_compiler(now: BaselineData, before: BaselineData) -> bool:
    """Whether the same software made the kernels. After an upgrade, slower kernels are the upgrade's doing."""
    ours, theirs = now.environment.software(), before.environment.software()
    return all(ours.get(name) == theirs.get(name) for name in ours | theirs if _MAKES_KERNELS.search(name))


def _may_pad(family: str) -> bool:
    """The copies that pad a matrix product on a GPU are pointwise kernels, named after the product."""
    return family.startswith("triton_poi_") and not {"mm", "addmm", "bmm"}.isdisjoint(family.split("_"))


def _padded_otherwise(now: BaselineData, before: BaselineData) -> bool:
    """Whether other products are padded, and no further kernel runs but for that.

    Padding that went away or moved says little by itself, so it counts only for an identical graph.
    """
    if now.kernels is None or before.kernels is None:
        return False
    ours, theirs = ({k: n for k, n in each.families.items() if _may_pad(k)} for each in (now.kernels, before.kernels))
    added = max(0.0, sum(ours.values()) - sum(theirs.values()))
    same_graph = compare(now, before) not in (None, "other graph")
    differs = added > 0 or (same_graph and ours != theirs)
    return differs and round(now.kernels.per_call - before.kernels.per_call - added, 2) <= 0


def same_graph_autotuned(now: BaselineData, before: BaselineData) -> bool:
    """For one graph and compiler, Inductor's own timings can pick other kernels from one compile to the next.

    Under max-autotune that may be any kernel. In every mode it is whether to pad a matrix product. For a baseline
    without hashes, the size of the graph is all there is to go by.
    """
    a, b = now.compile_cost, before.compile_cost
    if not (a and b and (a.ops, a.graphs) == (b.ops, b.graphs)) or compare(now, before) == "other graph":
        return False
    return _same_compiler(now, before) and ((a.autotuned and b.autotuned) or _padded_otherwise(now, before))


def tuning_explains_kernels(now: BaselineData, before: BaselineData, factor: float) -> bool:
    """Whether the autotuner's choices can account for this many times the kernels or launches."""
    waiver = waivers.PADDED_KERNELS if _padded_otherwise(now, before) else waivers.TUNED_KERNELS
    return same_graph_autotuned(now, before) and factor <= waiver.bound


def chose_other_kernels(now: BaselineData, before: BaselineData) -> bool:
    """Whether the autotuner did choose otherwise. All processes of a run share its choice."""
    other_families = bool(now.kernels and before.kernels and now.kernels.families != before.kernels.families)
    return same_graph_autotuned(now, before) and (other_families or compare(now, before) == "same graph, other tuning")


def _rise_us(now: BaselineData, before: BaselineData, selects: Callable[[str], object]) -> float:
    """The rise in device time that the selected families make. Those launched as often as before count."""
    if not (now.timing and before.timing and now.kernels and before.kernels):
        return 0.0
    ours, theirs = now.timing.subject.kernels_us, before.timing.subject.kernels_us
    if not theirs:
        return 0.0
    # Only the heaviest families have a time. Any other took no longer than the lightest of those.
    rise_us = sum(
        ours[family] - theirs.get(family, min(ours[family], *theirs.values()))
        for family, launches in now.kernels.families.items()
        if family in ours and selects(family) and launches == before.kernels.families.get(family)
    )
    return max(rise_us, 0)


def other_kernels_explain(now: BaselineData, before: BaselineData, slowdown: float, limit: float) -> bool:
    """Whether the autotuner's choice of kernels can account for a slowdown. It and the limit are logarithms."""
    if slowdown > math.log(waivers.TUNED_TIME.bound) or not chose_other_kernels(now, before):
        return False
    busy_us = before.timing.subject.busy_us if before.timing else None
    never_chosen_us = _rise_us(now, before, lambda family: not _MAY_BE_CHOSEN.search(family))
    return not busy_us or never_chosen_us <= math.expm1(limit) * busy_us


def tuning_explains(now: BaselineData, before: BaselineData, slowdown: float, limit: float, before_us: float) -> bool:
    """Whether other kernels or block sizes can account for a slowdown of a time that was `before_us`."""
    if chose_other_kernels(now, before):
        return other_kernels_explain(now, before, slowdown, limit)
    # In every mode, Inductor picks its kernels' block sizes by timing them when they first run. No hash shows that.
    same_code = compare(now, before) == "same graph" and _same_compiler(now, before)
    if not same_code or slowdown > math.log(waivers.TUNED_TIME.bound):
        return False
    unexplained = math.expm1(slowdown) - _rise_us(now, before, _HAS_BLOCK_SIZES.match) / before_us
    return unexplained <= math.expm1(limit)


def same_work(now: BaselineData, before: BaselineData) -> bool:
    """Whether the same generated code runs, and the host makes no more calls, give or take 1%."""
    ours, theirs = now.host_work, before.host_work
    return compare(now, before) == "same graph" and bool(ours and theirs and ours.per_call <= 1.01 * theirs.per_call)
