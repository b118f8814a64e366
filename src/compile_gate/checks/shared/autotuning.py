"""Tells whether two measurements are of the same program, and which changes Inductor's autotuner can explain."""

import math
import re
from collections.abc import Callable

from compile_gate.checks.shared import waivers
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.results import Program

# The software that makes or supplies the kernels among which the autotuner chooses.
_KERNEL_SOFTWARE = re.compile(r"(?i)^(torch|cuda)$|triton|cudnn|cublas|cutlass")
_HAS_BLOCK_SIZES = re.compile(r"triton_(poi|per|red)_")
# The kernels that another choice can replace or resize: Inductor's, and the libraries' for products and convolutions.
# CUTLASS calls its own `Kernel`, `Kernel2` or `device_kernel`.
_TUNABLE_KERNELS = re.compile(
    r"(?i)^triton_|^(device_)?kernel\d*$|gemm|gemv|nvjet|xmma|cutlass|cublas|splitk|conv|cudnn|[dw]grad|nhwc|nchw"
)


def compare(now: BaselineData, before: BaselineData | None) -> Program | None:
    """Return whether the graph and the generated code are the same as the baseline's, going by their hashes.

    Return None if either side lacks the hashes, as older baselines and eager-only cases do.
    """
    cost_now, cost_before = now.compile_cost, before.compile_cost if before else None
    if not (cost_now and cost_before and cost_now.graph_hash and cost_before.graph_hash):
        return None
    others = zip(now.other_ranks, before.other_ranks if before else (), strict=False)
    if cost_now.graph_hash != cost_before.graph_hash or any(compare(*pair) == "other graph" for pair in others):
        return "other graph"
    return "same graph" if cost_now.code_hash == cost_before.code_hash else "same graph, other tuning"


def _same_compiler(now: BaselineData, before: BaselineData) -> bool:
    """Whether the same software versions made the kernels. If not, slower kernels are due to the upgrade."""
    software_now, software_before = now.environment.software(), before.environment.software()
    return all(
        software_now.get(name) == software_before.get(name)
        for name in software_now | software_before
        if _KERNEL_SOFTWARE.search(name)
    )


def _may_pad(family: str) -> bool:
    """Whether a kernel family may be a copy that pads a matrix product on a GPU.

    Such copies are pointwise kernels that are named after the product.
    """
    return family.startswith("triton_poi_") and not {"mm", "addmm", "bmm"}.isdisjoint(family.split("_"))


def _only_padding_changed(now: BaselineData, before: BaselineData) -> bool:
    """Whether the padding of matrix products changed, and no kernels were added except for padding.

    Padding that went away or moved says little by itself, so it counts only for an identical graph.
    """
    if now.kernels is None or before.kernels is None:
        return False
    padding_now, padding_before = (
        {family: count for family, count in kernels.families.items() if _may_pad(family)}
        for kernels in (now.kernels, before.kernels)
    )
    added = max(0.0, sum(padding_now.values()) - sum(padding_before.values()))
    same_graph = compare(now, before) not in (None, "other graph")
    differs = added > 0 or (same_graph and padding_now != padding_before)
    return differs and round(now.kernels.per_call - before.kernels.per_call - added, 2) <= 0


def same_graph_autotuned(now: BaselineData, before: BaselineData) -> bool:
    """Whether the graph and the compiler are the same, and the autotuner was free to pick other kernels.

    Inductor picks kernels by timing them, so its choice can differ from one compile to the next. Under max-autotune it
    may replace any kernel. In every mode it decides whether to pad a matrix product. If the baseline has no hashes,
    graphs count as the same when their sizes are.
    """
    cost_now, cost_before = now.compile_cost, before.compile_cost
    if (
        not (cost_now and cost_before and (cost_now.ops, cost_now.graphs) == (cost_before.ops, cost_before.graphs))
        or compare(now, before) == "other graph"
    ):
        return False
    return _same_compiler(now, before) and (
        (cost_now.autotuned and cost_before.autotuned) or _only_padding_changed(now, before)
    )


def tuning_explains_kernels(now: BaselineData, before: BaselineData, factor: float) -> bool:
    """Whether the autotuner's choices can explain `factor` times as many kernels or launches."""
    waiver = waivers.PADDED_KERNELS if _only_padding_changed(now, before) else waivers.TUNED_KERNELS
    return same_graph_autotuned(now, before) and factor <= waiver.bound


def chose_other_kernels(now: BaselineData, before: BaselineData) -> bool:
    """Whether the autotuner did pick other kernels for the same graph. All processes of a run share its choice."""
    other_families = bool(now.kernels and before.kernels and now.kernels.families != before.kernels.families)
    return same_graph_autotuned(now, before) and (other_families or compare(now, before) == "same graph, other tuning")


def _rise_us(now: BaselineData, before: BaselineData, selects: Callable[[str], object]) -> float:
    """Return the rise in device time of the selected kernel families, counting those launched as often as before."""
    if not (now.timing and before.timing and now.kernels and before.kernels):
        return 0.0
    times_now, times_before = now.timing.subject.kernels_us, before.timing.subject.kernels_us
    if not times_before:
        return 0.0
    # Only the heaviest families have a time. Any other took no longer than the lightest of those.
    rise_us = sum(
        times_now[family] - times_before.get(family, min(times_now[family], *times_before.values()))
        for family, launches in now.kernels.families.items()
        if family in times_now and selects(family) and launches == before.kernels.families.get(family)
    )
    return max(rise_us, 0)


def other_kernels_explain(now: BaselineData, before: BaselineData, slowdown: float, limit: float) -> bool:
    """Whether the autotuner's choice of kernels can explain a slowdown. `slowdown` and `limit` are logarithms."""
    if slowdown > math.log(waivers.TUNED_TIME.bound) or not chose_other_kernels(now, before):
        return False
    busy_us = before.timing.subject.busy_us if before.timing else None
    untunable_rise_us = _rise_us(now, before, lambda family: not _TUNABLE_KERNELS.search(family))
    return not busy_us or untunable_rise_us <= math.expm1(limit) * busy_us


def tuning_explains(now: BaselineData, before: BaselineData, slowdown: float, limit: float, before_us: float) -> bool:
    """Whether other kernels or block sizes can explain a slowdown of a time that was `before_us`."""
    if chose_other_kernels(now, before):
        return other_kernels_explain(now, before, slowdown, limit)
    # In every mode, Inductor picks its kernels' block sizes by timing them when they first run. No hash shows that.
    same_code = compare(now, before) == "same graph" and _same_compiler(now, before)
    if not same_code or slowdown > math.log(waivers.TUNED_TIME.bound):
        return False
    unexplained = math.expm1(slowdown) - _rise_us(now, before, _HAS_BLOCK_SIZES.match) / before_us
    return unexplained <= math.expm1(limit)


def same_work(now: BaselineData, before: BaselineData) -> bool:
    """Whether the same generated code runs, and the host makes at most 1% more function calls."""
    work_now, work_before = now.host_work, before.host_work
    return compare(now, before) == "same graph" and bool(
        work_now and work_before and work_now.per_call <= 1.01 * work_before.per_call
    )
