"""FLOPs of the eager build, by torch's formulas. Nothing compiles under a dispatch mode, so that side cannot count."""

from typing import Any

import torch
from torch.utils import flop_counter

from compile_gate.measure.internals import operators
from compile_gate.measure.workload.driver import SEED, Driver
from compile_gate.records.measurement import Flops

_MOVING = {"_to_copy", "copy_", "clone", "cat", "stack", "_local_scalar_dense", "fill_", "zero_", "arange"}


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    batch, heads, queries, width = query.shape
    return int(2 * batch * heads * queries * key.shape[-2] * (width + value.shape[-1]))


def _attention_backward(_grad: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """The scores again, then two products for each of the forward's two."""
    batch, heads, queries, width = query.shape
    return int(2 * batch * heads * queries * key.shape[-2] * (3 * width + 2 * value.shape[-1]))


def count(driver: Driver) -> Flops:
    aten = torch.ops.aten
    formulas: dict[Any, Any] = {
        **flop_counter.flop_registry,
        # torch has no formula for the CPU's flash attention.
        getattr(aten, "_scaled_dot_product_flash_attention_for_cpu"): _attention,  # noqa: B009
        getattr(aten, "_scaled_dot_product_flash_attention_for_cpu_backward"): _attention_backward,  # noqa: B009
    }
    total, uncounted = 0, set()

    def seen(operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        nonlocal total
        packet = getattr(operator, "overloadpacket", operator)
        name = packet.__name__
        if packet in formulas:
            total += formulas[packet](*args, **kwargs, out_val=result)
        elif not (
            torch.Tag.pointwise in getattr(operator, "tags", ())
            or name in _MOVING
            or name.startswith(("zeros", "ones", "full", "new_", "_record_function", "scalar_tensor"))
            or operators.is_free(name)
        ):
            uncounted.add(str(packet).removeprefix("aten."))

    # The fused transformer layer is one operator without a formula.
    fastpath = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        for index in driver.one_pass(SEED):
            with operators.EachOperator(seen, set(formulas)):
                driver.invoke(index)
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath)
    return Flops(per_call=round(total / len(driver.calls), 1), uncounted=tuple(sorted(uncounted)))
