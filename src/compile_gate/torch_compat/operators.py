"""Helpers that classify operators, and a dispatch mode that reports each one that runs eagerly."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from compile_gate.torch_compat.higher_order import HigherOrderMode

_ALLOCATING = ("empty", "new_empty", "resize_", "resize_as_", "set_", "record_stream")
_METADATA_ONLY = {
    *("_unsafe_view", "detach_", "lift_fresh", "result_type", "is_nonzero", "is_same_size", "type_as", "as_strided_"),
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "size", "stride", "numel", "dropout", "broadcast_tensors"),
    *("_has_compatible_shallow_copy_type", "_fused_sdp_choice", "is_pinned", "meshgrid"),
}


@functools.cache
def is_free(name: str) -> bool:
    """Whether an ATen operator by itself only allocates or makes a view."""
    if name.startswith(_ALLOCATING) or name in _METADATA_ONLY:
        return True
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(getattr(packet, overload).is_view for overload in packet.overloads())


def argument_names(packet: Any) -> list[str]:
    """Return the names of the arguments of an operator's default overload."""
    return [argument.name for argument in packet.default._schema.arguments]


def is_written(argument: Any) -> bool:
    """Whether an operator writes to this argument of its schema."""
    return bool(argument.alias_info and argument.alias_info.is_write)


def holds_subclass(func: Any, types: Any) -> bool:
    """Whether an operator was given a wrapper tensor subclass, such as a DTensor.

    A dispatch mode should then return `NotImplemented`. The subclass runs plain operators, which the mode does see.
    """
    if not isinstance(func, torch._ops.OpOverload):
        return False
    return any(map(torch.utils._python_dispatch.is_traceable_wrapper_subclass_type, types))


class EachOperator(HigherOrderMode):
    """A dispatch mode that calls `seen(operator, args, kwargs, result)` after each operator.

    Composite operators are decomposed first, unless they are in `whole`.
    """

    def __init__(self, seen: Callable[..., None], whole: set[Any]) -> None:
        super().__init__()
        self._seen, self._whole = seen, whole

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if holds_subclass(func, types):
            return NotImplemented
        kwargs = kwargs or {}
        packet = getattr(func, "overloadpacket", func)
        # Nested tensors have kernels of their own, so their operators are not decomposed.
        nested = any(isinstance(arg, torch.Tensor) and arg.is_nested for arg in args)
        if packet not in self._whole and getattr(func, "namespace", "") == "aten" and not nested:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        self._seen(func, args, kwargs, result)
        return result
