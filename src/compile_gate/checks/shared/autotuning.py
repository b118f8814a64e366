"""Tells whether two measurements are of the same program, and which changes Inductor's autotuner can explain.

Inductor picks some kernels by timing them, so two compiles of one graph can differ. There is one rule for that: if the
graph and the software are the same, a rise in what Inductor picked is unproven, up to a bound.
"""

import math
import re

from compile_gate.checks.shared import waivers
from compile_gate.schema.measurement import BaselineData, Kernels
from compile_gate.schema.results import Program

EXPLANATION = "The graph is the same, so the autotuner may just have picked other kernels or block sizes."

# The software that makes or supplies the kernels among which the autotuner chooses.
_KERNEL_SOFTWARE = re.compile(r"(?i)^(torch|cuda)$|triton|cudnn|cublas|cutlass")
_HAS_BLOCK_SIZES = re.compile(r"triton_(poi|per|red)_")
# The kernels that another choice can replace or resize: Inductor's, and the libraries' for products and convolutions.
# CUTLASS calls its own `Kernel`, `Kernel2` or `device_kernel`.
_TUNABLE_KERNELS = re.compile(
    r"(?i)^triton_|^(device_)?kernel\d*$|gemm|gemv|nvjet|xmma|cutlass|cublas|splitk|conv|cudnn|[dw]grad|nhwc|nchw"
)
_PRODUCTS = frozenset({"mm", "addmm", "bmm"})


def compare(now: BaselineData, before: BaselineData | None) -> Program | None:
    """Return whether the graph and the generated code are the same as the baseline's, going by their hashes.

    Return None if either side lacks the hashes, as older baselines and eager-only cases do.
    """
    if before is None or now.compile_cost is None or before.compile_cost is None:
        return None
    if not now.compile_cost.graph_hash or not before.compile_cost.graph_hash:
        return None
    if now.compile_cost.graph_hash != before.compile_cost.graph_hash:
        return "other graph"
    for rank_now, rank_before in zip(now.other_ranks, before.other_ranks, strict=False):
        if compare(rank_now, rank_before) == "other graph":
            return "other graph"
    if now.compile_cost.code_hash != before.compile_cost.code_hash:
        return "same graph, other tuning"
    return "same graph"


def _same_graph_and_software(now: BaselineData, before: BaselineData) -> bool:
    """Whether the same versions compiled the same graph. Without hashes, graphs of one size count as the same."""
    cost_now, cost_before = now.compile_cost, before.compile_cost
    if cost_now is None or cost_before is None or compare(now, before) == "other graph":
        return False
    if (cost_now.ops, cost_now.graphs) != (cost_before.ops, cost_before.graphs):
        return False
    software_now, software_before = now.environment.software(), before.environment.software()
    names = filter(_KERNEL_SOFTWARE.search, software_now | software_before)
    return all(software_now.get(name) == software_before.get(name) for name in names)


def _padding(kernels: Kernels) -> dict[str, float]:
    """Return the launches of the kernels that may pad a matrix product: pointwise ones that are named after it."""
    return {
        family: count
        for family, count in kernels.families.items()
        if family.startswith("triton_poi_") and _PRODUCTS.intersection(family.split("_"))
    }


def _only_padding_changed(now: BaselineData, before: BaselineData) -> bool:
    """Whether the padding of matrix products changed, and no kernels were added except for padding."""
    if now.kernels is None or before.kernels is None:
        return False
    padding_now, padding_before = _padding(now.kernels), _padding(before.kernels)
    added_padding = max(0.0, sum(padding_now.values()) - sum(padding_before.values()))
    added_in_all = now.kernels.per_call - before.kernels.per_call
    if round(added_in_all - added_padding, 2) > 0:
        return False
    if compare(now, before) is None:  # without hashes, padding that went away or moved may be another graph's
        return added_padding > 0
    return padding_now != padding_before


def may_pick_kernels(now: BaselineData, before: BaselineData) -> bool:
    """Whether the graph and the software are the same, and Inductor was free to pick other kernels.

    Under max-autotune it may replace any kernel. In every mode it decides whether to pad a matrix product.
    """
    if not _same_graph_and_software(now, before):
        return False
    assert now.compile_cost and before.compile_cost
    return (now.compile_cost.autotuned and before.compile_cost.autotuned) or _only_padding_changed(now, before)


def picked_other_kernels(now: BaselineData, before: BaselineData) -> bool:
    """Whether Inductor did pick other kernels for the same graph. All processes of a run share its choice."""
    if not may_pick_kernels(now, before):
        return False
    if now.kernels and before.kernels and now.kernels.families != before.kernels.families:
        return True
    return compare(now, before) == "same graph, other tuning"


def explains_kernels(now: BaselineData, before: BaselineData, factor: float) -> bool:
    """Whether the autotuner can explain `factor` times as many kernels or launches."""
    return factor <= waivers.TUNED_KERNELS.bound and may_pick_kernels(now, before)


def explains_memory(now: BaselineData, before: BaselineData, rise_bytes: float) -> bool:
    """Whether the autotuner can explain a rise in memory.

    Other kernels change only the memory that a call needs, so the allowance for the peak is a share of that too.
    """
    if before.memory is None or not may_pick_kernels(now, before):
        return False
    return rise_bytes < (waivers.TUNED_COST.bound - 1) * before.memory.working_bytes


def _rises_us(now: BaselineData, before: BaselineData) -> dict[str, float]:
    """Return the rise in device time of each kernel family that is launched as often as before."""
    if not (now.timing and before.timing and now.kernels and before.kernels):
        return {}
    times_before = before.timing.subject.kernels_us
    if not times_before:
        return {}
    rises = {}
    for family, time_us in now.timing.subject.kernels_us.items():
        launches = now.kernels.families.get(family)
        if launches is not None and launches == before.kernels.families.get(family):
            # Only the heaviest families have a time. Any other took no longer than the lightest of those.
            at_most_us = min(time_us, *times_before.values())
            rises[family] = time_us - times_before.get(family, at_most_us)
    return rises


def explains_time(now: BaselineData, before: BaselineData, slowdown: float, limit: float, before_us: float) -> bool:
    """Whether a time that was `before_us` is within `limit`, but for the kernels that Inductor picked or sized.

    `slowdown` and `limit` are logarithms of ratios.
    """
    if slowdown > math.log(waivers.TUNED_COST.bound) or not _same_graph_and_software(now, before):
        return False
    rises = _rises_us(now, before)
    if picked_other_kernels(now, before):
        unexplained_us = sum(rise for family, rise in rises.items() if not _TUNABLE_KERNELS.search(family))
    elif compare(now, before) == "same graph":
        # In every mode, Inductor picks its kernels' block sizes by timing them when they first run. No hash shows that.
        resized_us = sum(rise for family, rise in rises.items() if _HAS_BLOCK_SIZES.match(family))
        unexplained_us = math.expm1(slowdown) * before_us - max(resized_us, 0)
    else:
        return False
    return unexplained_us <= math.expm1(limit) * before_us
