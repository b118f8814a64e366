"""Running a workload in float64, whatever dtypes its code names; and seeing the autocasts inside it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from compile_gate.measure.internals import operators, tensors

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
# Loss scaling and fused optimizers read their counters and flags as float32, whatever the weights are.
_NEED_FLOAT32_COUNTERS = ("aten::_amp_", "aten::_fused_ada", "aten::_fused_sgd")
_COUNTERS = {"found_inf", "inv_scale", "grad_scale", "state_steps", "lr"}


def _wide(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


def _with_float32_counters(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def narrow(tensor: torch.Tensor) -> torch.Tensor:
        copies.append((tensor, tensor.float()))
        return copies[-1][1]

    def passed(name: str, value: Any) -> Any:
        is_scale = name == "self" and "update_scale" in func._schema.name
        return tree_map_only(torch.Tensor, narrow, value) if name in _COUNTERS or is_scale else value

    positional = [passed(each.name, value) for each, value in zip(func._schema.arguments, args, strict=False)]
    result = func(*positional, **{name: passed(name, value) for name, value in kwargs.items()})
    for original, copy in copies:
        if not torch.equal(original.float(), copy):
            original.copy_(copy)
    return None if result is None else args[0]


class _Float64(TorchDispatchMode):
    """Widens the casts in the code, and the tensors that it makes or that the gate cannot reach."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operators.holds_subclass(func, types):
            return NotImplemented
        if func._schema.is_mutable and func._schema.name.startswith(_NEED_FLOAT32_COUNTERS):
            return _with_float32_counters(func, args, kwargs or {})
        if func._schema.is_mutable or (func.is_view and func.overloadpacket is not torch.ops.aten.to):
            return func(*args, **(kwargs or {}))
        return func(*tree_map(_wide, args), **tree_map(_wide, kwargs or {}))


def _set_data(tensor: torch.Tensor, data: torch.Tensor, grad: torch.Tensor | None) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = data
    if tensor.is_leaf and tensor.requires_grad:
        tensor.grad = grad


@contextmanager
def in_float64(held: Iterable[torch.Tensor]) -> Iterator[None]:
    """Widen these tensors in place, and every other on its way into an operator."""
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for tensor in held:
            if tensor.dtype in _NARROW and tensors.stored_parts(tensor).keys() == {""}:
                grad = tensor.grad if tensor.is_leaf else None
                undo.callback(_set_data, tensor, tensor.data, grad)
                _set_data(tensor, tensor.data.double(), None if grad is None else grad.double())
        mode: Any = _Float64
        undo.enter_context(mode())
        yield


@contextmanager
def noting_autocasts(dtypes: set[torch.dtype]) -> Iterator[None]:
    """Add the dtype of each autocast region that is entered. Not for compiled code: Dynamo would trace the hook."""
    region: Any = torch.autocast
    enter = region.__enter__

    def noted(self: Any) -> Any:
        if self._enabled:
            dtypes.add(self.fast_dtype)
        return enter(self)

    region.__enter__ = noted
    try:
        yield
    finally:
        region.__enter__ = enter
