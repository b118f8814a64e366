"""Running a workload in float64, whatever dtypes its code names."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


def widen(tensors: Iterable[torch.Tensor]) -> None:
    torch.set_default_dtype(torch.float64)
    for tensor in tensors:
        if tensor.dtype in _NARROW:
            grad = tensor.grad if tensor.is_leaf else None
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.double()
            if grad is not None:
                tensor.grad = grad.double()


def _wide(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class Float64(TorchDispatchMode):
    """Widens what `widen` could not reach: casts in the code, and tensors that it makes or keeps out of sight."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable or (func.is_view and func.overloadpacket is not torch.ops.aten.to):
            return func(*args, **(kwargs or {}))
        return func(*tree_map(_wide, args), **tree_map(_wide, kwargs or {}))
