"""A dispatch mode that rounds slightly differently, to find out how far rounding alone moves a workload's results.

The results of arithmetic are moved by their last bits, as another correct kernel might move them. Operators that only
copy or select are exact in every kernel, so they are left alone.
"""

from typing import Any

import torch

from compile_gate.torch_compat import higher_order, operators

_ROUNDING_OPERATORS = {
    *("add", "sub", "rsub", "mul", "div", "pow", "reciprocal", "sqrt", "rsqrt", "lerp", "addcmul", "addcdiv"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "sigmoid", "erf", "atan2"),
    *("gelu", "silu", "mish", "elu", "softplus", "_softmax", "_safe_softmax", "_log_softmax", "logsumexp"),
    *("sum", "mean", "var", "std", "var_mean", "prod", "cumsum", "cumprod", "linalg_vector_norm"),
    *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "matmul", "linear", "einsum", "_grouped_mm"),
    *("index_add", "scatter_add", "scatter_reduce"),
}
# Parts of the names of fused operators, which torch has in many variants.
_ROUNDING_FAMILIES = ("conv", "attention", "_norm", "rnn", "lstm", "gru", "transformer", "avg_pool", "bilinear")
_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _rounds_result(operator: Any) -> bool:
    """Whether this is an out-of-place ATen operator whose result is rounded."""
    if operator.namespace != "aten" or operator.is_view or operator._schema.is_mutable:
        return False
    name = operator.overloadpacket.__name__.removesuffix("_backward").removesuffix("_backward_data")
    return name in _ROUNDING_OPERATORS or any(family in name for family in _ROUNDING_FAMILIES)


def _perturb(tensor: torch.Tensor, seed: int) -> None:
    """Change the last bits of a tensor's elements, in place.

    Equal elements move alike. Whole numbers stay, since they may be exact.

    In half precision one element in eight moves by one unit in the last place, which is about as much as one more
    rounding. Kernels in wider dtypes differ by their order of summation too, so there elements move by up to three.
    """
    bits = tensor.view(_INTEGERS_BY_SIZE[tensor.element_size()])
    mixed = (bits.to(torch.int32) + seed * 7919) * 1103515245
    mixed = ((mixed ^ (mixed >> 15)) * 1664525) >> 16
    if tensor.element_size() == 2:
        steps = (mixed % 16 == 0).to(bits.dtype) - (mixed % 16 == 1).to(bits.dtype)
    else:
        steps = (mixed % 7 - 3).to(bits.dtype)
    is_inexact = (tensor != tensor.round()) & (tensor.abs() >= torch.finfo(tensor.dtype).tiny)
    bits.add_(steps * is_inexact)


def _is_plain_float(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested or value.is_meta:
        return False
    return value.is_floating_point() and value.element_size() in _INTEGERS_BY_SIZE


class PerturbedRounding(higher_order.HigherOrderMode):
    """A dispatch mode that perturbs the results of arithmetic. Each `seed` gives another perturbation."""

    seed = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if higher_order.is_higher_order(func):
            return self.call_higher_order(func, args, kwargs)
        if operators.holds_subclass(func, types):
            return NotImplemented
        result = func(*args, **kwargs)
        if _rounds_result(func):
            # Some operators hand an argument back, or one number expanded to many elements.
            tree_leaves = torch.utils._pytree.tree_leaves
            given = {id(argument) for argument in tree_leaves((args, kwargs))}
            for tensor in filter(_is_plain_float, tree_leaves(result)):
                if id(tensor) not in given and 0 not in tensor.stride():
                    _perturb(tensor, self.seed)
        return result
