"""Access to the plain tensors inside tensors of other kinds: subclasses, nested, sparse and quantized ones.

A subclass, such as a quantized weight or a DTensor, supports only the operators that its model needs. So the gate
runs none on it, and works on its inner tensors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from compile_gate.torch_compat import hooks

# A small sparse tensor is read densely, so that it does not matter which zeros it stores.
_DENSE_LIMIT = 2**24


@contextmanager
def unobserved() -> Iterator[None]:
    """Turn off dispatch modes, torch function overrides and gradients, for the gate's own arithmetic.

    Neither the reference's widening nor the user's modes may affect that arithmetic.
    """
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def is_sparse(tensor: torch.Tensor) -> bool:
    return "sparse" in str(tensor.layout)


def stored_parts(tensor: torch.Tensor, path: str = "") -> dict[str, torch.Tensor]:
    """Return the tensors that hold a tensor's data, by the path to each. Writing to them changes the tensor."""
    inner: dict[str, Any]
    wait = getattr(type(tensor), "trigger_wait", None)
    if wait:  # this is eager's result of a collective that may still be running
        return stored_parts(wait(tensor), path)
    if tensor.layout == torch.jagged:
        jagged: Any = tensor
        inner = {".values": jagged._values, ".offsets": jagged._offsets, ".lengths": jagged._lengths}
    elif tensor.is_nested:
        inner = {f"[{index}]": row for index, row in enumerate(tensor.unbind())}
    elif torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):
        inner = {f".{name}": getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    else:
        return {path: tensor}
    found: dict[str, torch.Tensor] = {}
    for step, part in inner.items():
        if isinstance(part, torch.Tensor):
            found |= stored_parts(part, path + step)
    return found


def dense_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return a tensor's contents as plain, dense, detached tensors, by the path to each. Some may be copies."""
    found: dict[str, torch.Tensor] = {}
    for path, part in stored_parts(tensor).items():
        with torch._C.DisableTorchFunctionSubclass():
            part = part.detach()
        if is_sparse(part) and part.numel() > _DENSE_LIMIT:
            part = part.to_sparse_coo().coalesce()
            found |= {f"{path}.indices": part.indices(), f"{path}.values": part.values()}
        elif part.is_quantized:
            found[path] = part.dequantize()
        else:
            found[path] = part.to_dense().resolve_conj().resolve_neg()
    return found


def differentiable_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return regularly shaped parts through which a gradient reaches all of a tensor, by the path to each."""
    if tensor.layout == torch.jagged:
        return {".values": tensor.values()}
    to_local = getattr(tensor, "to_local", None)
    if to_local:  # a DTensor
        return {".local": to_local()}
    if tensor.is_nested:
        return {f"[{index}]": row for index, row in enumerate(tensor.unbind())}
    return {"": tensor}


def shape_of(tensor: torch.Tensor) -> list[int]:
    """Return a tensor's shape.

    A nested tensor has no shape that is the same in every process, so the shape of its first stored part is used.
    """
    if not tensor.is_nested:
        return list(tensor.shape)
    shapes = (list(part.shape) for part in stored_parts(tensor).values())
    return next(shapes, [])


def stored_elements(tensor: torch.Tensor) -> int:
    """Return how many elements a sparse tensor stores."""
    if tensor.layout == torch.sparse_coo:
        return tensor._values().numel()
    return tensor.values().numel()


def writes_to(tensor: torch.Tensor) -> int:
    """Return a tensor's version, which rises when it is written in place. An inference tensor always gives 0."""
    if tensor.is_inference():
        return 0
    return tensor._version


def has_static_address(tensor: torch.Tensor) -> bool:
    """Whether `mark_static_address` has marked a tensor. Inductor then relies on its alignment without checking it."""
    hooks.require("graph_shapes")
    return torch._dynamo.utils.get_static_address_type(tensor) is not None
