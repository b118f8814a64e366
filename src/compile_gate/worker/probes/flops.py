"""The FLOPs of the eager build, computed by formula.

The compiled build cannot be counted, because nothing compiles under a dispatch mode.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import flop_counter

from compile_gate.schema.measurement import Flops
from compile_gate.system import debug_log
from compile_gate.torch_compat import frames, operators, tensors
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.values.recording import dtype_name
from compile_gate.worker.workload import trees
from compile_gate.worker.workload.driver import SEED

_DATA_MOVEMENT = {"_to_copy", "copy_", "clone", "cat", "stack", "_local_scalar_dense", "fill_", "zero_", "arange"}
_CREATION_PREFIXES = ("zeros", "ones", "full", "new_", "_record_function", "scalar_tensor")
# Matrix products that may have a sparse factor, each with the position of its first factor among the arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "_sparse_addmm": 1, "addmv": 1}
_ATTENTION_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
# Attention over sequences packed into one tensor, as for jagged tensors, with the arguments that hold their bounds.
_PACKED_ATTENTION = {
    "_flash_attention": ("cum_seq_q", "cum_seq_k"),
    "_efficient_attention": ("cu_seqlens_q", "cu_seqlens_k"),
}
Formula = Callable[..., int]


def _attention(scores: int, query: Any, value: Any, backward: bool) -> int:
    """Return the FLOPs of attention's forward or backward.

    `scores` is the number of query-key pairs over all query heads, so grouped-query attention counts in full. The
    backward recomputes the scores, and then does two matrix products for each of the forward's two.
    """
    width, value_width = query.shape[-1], value.shape[-1]
    return int(2 * scores * (3 * width + 2 * value_width if backward else width + value_width))


def _padded_attention(*args: Any, backward: bool, **_: Any) -> int:
    """Return the FLOPs of attention over tensors of shape (batch, heads, length, width)."""
    query, key, value = args[1:4] if backward else args[:3]
    return _attention(query.shape[:-1].numel() * key.shape[-2], query, value, backward)


def _packed_attention(*args: Any, names: list[str], bounds: tuple[str, str], backward: bool, **kwargs: Any) -> int:
    """Return the FLOPs of attention over sequences that may be packed into one tensor.

    `names` are the operator's argument names, and `bounds` names the two that hold the cumulative sequence lengths.
    """
    given = dict(zip(names, args, strict=False)) | kwargs
    query, key = given["query"], given["key"]
    if given.get(bounds[0]) is None:  # the tensors are (batch, length, heads, width)
        scores = query.shape[:-1].numel() * key.shape[-3]
    else:
        queries, keys = (given[name].long().diff() for name in bounds)
        scores = int((queries * keys).sum()) * query.shape[-2]
    return _attention(scores, query, given["value"], backward)


def _formulas() -> dict[Any, Formula]:
    """Return torch's FLOP formulas by operator, with those for attention replaced.

    torch has none for attention on the CPU, and some versions raise for grouped-query attention.
    """
    found: dict[Any, Formula] = dict(flop_counter.flop_registry)
    for backward in (False, True):
        for kernel in _ATTENTION_KERNELS:
            operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}{'_backward' if backward else ''}")
            found[operator] = functools.partial(_padded_attention, backward=backward)
        for kernel, bounds in _PACKED_ATTENTION.items():
            operator = getattr(torch.ops.aten, f"{kernel}_{'backward' if backward else 'forward'}")
            names = operators.argument_names(operator)
            found[operator] = functools.partial(_packed_attention, names=names, bounds=bounds, backward=backward)
    return found


def _sparse_product(left: torch.Tensor, right: torch.Tensor) -> int:
    """Return the FLOPs of a product of a sparse and a dense matrix.

    Each stored element of the sparse matrix is multiplied by one row or column of the other.
    """
    if tensors.is_sparse(left) and tensors.is_sparse(right):
        raise ValueError("the work depends on where the stored elements lie")
    if tensors.is_sparse(left):
        return 2 * tensors.stored_elements(left) * (right.shape[-1] if right.dim() > 1 else 1)
    return 2 * tensors.stored_elements(right) * left.shape[-2]


def _dtype_of(args: Any, kwargs: Any) -> str:
    """Return the name of the first tensor argument's dtype. Under autocast, this is the dtype after the cast."""
    first = next((tensor for _, tensor in trees.tensors([args, kwargs])), None)
    return dtype_name(first.dtype) if first is not None else "unknown"


class _FlopCounter:
    """Totals of FLOPs by dtype and by line, and the names of the operators that could not be counted."""

    def __init__(self) -> None:
        self.formulas = _formulas()
        self.by_dtype: Counter[str] = Counter()
        self.lines: dict[str, Counter[frames.Frame | None]] = defaultdict(Counter)  # for each dtype
        self.uncounted: set[str] = set()

    def _count(self, operator: Any, packet: Any, args: Any, kwargs: Any, result: Any) -> int | None:
        """Return the FLOPs of one operator call, or None if there is no formula for it."""
        name = packet.__name__
        if name in ("matmul", "bmm", "linear") and args[0].is_nested:
            rows = zip(args[0].unbind(), result.unbind(), strict=True)
            return sum(2 * product.numel() * left.shape[-1] for left, product in rows)
        if name in _PRODUCTS and any(map(tensors.is_sparse, factors := args[_PRODUCTS[name] :][:2])):
            return _sparse_product(*factors)
        if packet in self.formulas:
            return int(self.formulas[packet](*args, **kwargs, out_val=result))
        pointwise = torch.Tag.pointwise in getattr(operator, "tags", ())
        is_free = pointwise or name in _DATA_MOVEMENT or name.startswith(_CREATION_PREFIXES) or operators.is_free(name)
        return 0 if is_free else None

    def add(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        packet = getattr(operator, "overloadpacket", operator)
        try:
            flops = self._count(operator, packet, args, kwargs, result)
        except Exception:  # the formula does not cover these arguments
            debug_log.note_error("applying a formula for FLOPs")
            flops = None
        if flops is None:
            self.uncounted.add(str(packet).removeprefix("aten."))
        elif flops:
            dtype = _dtype_of(args, kwargs)
            self.by_dtype[dtype] += flops
            self.lines[dtype][frames.own(frames.live())] += flops


def read(replay: Replay) -> Flops:
    """Run one pass, and return its FLOPs per call, with the line that does the most in each dtype."""
    driver, counter = replay.driver, _FlopCounter()
    # Turn the fast path off, since its fused transformer layer is one operator without a formula.
    fastpath = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        for index in driver.one_pass(SEED):
            with operators.EachOperator(counter.add, set(counter.formulas)):
                driver.invoke(index)
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath)
    return Flops(
        per_call=round(counter.by_dtype.total() / len(driver.calls), 1),
        uncounted=tuple(sorted(counter.uncounted)),
        by_dtype={dtype: round(flops / len(driver.calls), 1) for dtype, flops in sorted(counter.by_dtype.items())},
        heaviest=tuple(
            frames.event([line], dtype, count=round(flops / len(driver.calls), 1))
            for dtype, lines in sorted(counter.lines.items())
            for line, flops in lines.most_common(1)
            if line
        ),
    )
