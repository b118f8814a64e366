"""Tells which variations a saved model is held to: those that it accepts, within the sizes that the user declared."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from compile_gate.declare import Call, Workload
from compile_gate.worker.observers.saved_model import SavedModel


def _declared_sizes(value: Any, declared: Any) -> Iterator[tuple[int, Any]]:
    """Yield each size of the tensors in `value`, with what `declared`, a part of `dynamic_shapes`, says of it."""
    entries: list[tuple[Any, Any]] = []
    if isinstance(declared, Mapping):
        entries = list(declared.items())
    elif isinstance(declared, (list, tuple)):
        entries = list(enumerate(declared))
    for key, part in entries:
        if isinstance(value, torch.Tensor):
            yield value.shape[key], part
        elif (isinstance(value, Mapping) and key in value) or (isinstance(value, Sequence) and isinstance(key, int)):
            yield from _declared_sizes(value[key], part)


def _is_within_declared_sizes(workload: Workload, call: Call) -> bool:
    """Whether no size lies outside the `min` and `max` of its `Dim`."""
    arguments: Any = [*call.args, *call.kwargs.values()]
    if isinstance(workload.dynamic_shapes, Mapping):
        signature = inspect.signature(getattr(workload.fn, "forward", workload.fn))
        arguments = call.kwargs | signature.bind(*call.args, **call.kwargs).arguments
    for size, dim in _declared_sizes(arguments, workload.dynamic_shapes):
        least, most = getattr(dim, "min", None), getattr(dim, "max", None)
        if (least is not None and size < least) or (most is not None and size > most):
            return False
    return True


def accepts(model: SavedModel, workload: Workload, call: Call) -> bool:
    """Whether the model takes this call, and the user has not ruled its sizes out."""
    try:
        if model.check_call:
            model.check_call(call)
    except (ValueError, RuntimeError):
        return False
    return _is_within_declared_sizes(workload, call)
