"""Formulas for the floating-point operations of torch's operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from compile_gate.torch_compat import hooks, operators, tensors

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
    if backward:
        return int(2 * scores * (3 * width + 2 * value_width))
    return int(2 * scores * (width + value_width))


def _padded_attention(*args: Any, backward: bool, **_: Any) -> int:
    """Return the FLOPs of attention over tensors of shape (batch, heads, length, width)."""
    if backward:
        args = args[1:]  # the first is the output's gradient
    query, key, value = args[:3]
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


def by_operator() -> dict[Any, Formula]:
    """Return torch's FLOP formulas by operator, with those for attention replaced.

    torch has none for attention on the CPU, and some versions raise for grouped-query attention.
    """
    hooks.require("flops")
    found: dict[Any, Formula] = dict(torch.utils.flop_counter.flop_registry)
    for kernel in _ATTENTION_KERNELS:
        for suffix, backward in (("", False), ("_backward", True)):
            operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}{suffix}")
            found[operator] = functools.partial(_padded_attention, backward=backward)
    for kernel, bounds in _PACKED_ATTENTION.items():
        for suffix, backward in (("_forward", False), ("_backward", True)):
            operator = getattr(torch.ops.aten, f"{kernel}{suffix}")
            names = operators.argument_names(operator)
            found[operator] = functools.partial(_packed_attention, names=names, bounds=bounds, backward=backward)
    return found


def _sparse_product(left: torch.Tensor, right: torch.Tensor) -> int:
    """Return the FLOPs of a product of a sparse and a dense matrix.

    Each stored element of the sparse matrix is multiplied by one row or column of the other.
    """
    if tensors.is_sparse(left) and tensors.is_sparse(right):
        raise ValueError("the work depends on where the stored elements lie")
    if tensors.is_sparse(right):
        return 2 * tensors.stored_elements(right) * left.shape[-2]
    if right.dim() > 1:
        return 2 * tensors.stored_elements(left) * right.shape[-1]
    return 2 * tensors.stored_elements(left)


def count(formulas: dict[Any, Formula], operator: Any, args: Any, kwargs: Any, result: Any) -> int | None:
    """Return the FLOPs of one operator call, or None if there is no formula for it."""
    packet = getattr(operator, "overloadpacket", operator)
    name = packet.__name__
    if name in ("matmul", "bmm", "linear") and args[0].is_nested:
        rows = zip(args[0].unbind(), result.unbind(), strict=True)
        return sum(2 * product.numel() * left.shape[-1] for left, product in rows)
    if name in _PRODUCTS:
        first = _PRODUCTS[name]
        factors = args[first : first + 2]
        if any(map(tensors.is_sparse, factors)):
            return _sparse_product(*factors)
    if packet in formulas:
        return int(formulas[packet](*args, **kwargs, out_val=result))
    if torch.Tag.pointwise in getattr(operator, "tags", ()):
        return 0
    if name in _DATA_MOVEMENT or name.startswith(_CREATION_PREFIXES) or operators.is_free(name):
        return 0
    return None
