"""Running a workload in float64, whatever dtypes its code names."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


def _wide(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class _Float64(TorchDispatchMode):
    """Widens what is not at hand: casts in the code, and tensors that it makes or keeps out of sight."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable or (func.is_view and func.overloadpacket is not torch.ops.aten.to):
            return func(*args, **(kwargs or {}))
        return func(*tree_map(_wide, args), **tree_map(_wide, kwargs or {}))


def _set_data(tensor: torch.Tensor, data: torch.Tensor, grad: torch.Tensor | None) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = data
    if tensor.is_leaf and tensor.requires_grad:
        tensor.grad = grad


@contextmanager
def in_float64(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Widen these tensors in place, and every other on its way into an operator."""
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for tensor in tensors:
            if tensor.dtype in _NARROW:
                grad = tensor.grad if tensor.is_leaf else None
                undo.callback(_set_data, tensor, tensor.data, grad)
                _set_data(tensor, tensor.data.double(), None if grad is None else grad.double())
        mode: Any = _Float64
        undo.enter_context(mode())
        yield
