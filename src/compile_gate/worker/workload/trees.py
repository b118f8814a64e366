"""Walks any nesting of values, and gives a readable path to each leaf."""

import dataclasses
import enum
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from compile_gate.system import debug_log
from compile_gate.worker.workload import objects

NUMBERS = (bool, int, float, complex, np.generic)
WORDS = (str, bytes, type(None), enum.Enum, range, slice, PurePath, torch.dtype, torch.device, type)
CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_MAX_DEPTH = 64
EMPTY = "empty container"


@dataclasses.dataclass(frozen=True)
class Opaque:
    """A placeholder for a value whose contents cannot be inspected."""

    type_name: str


def attributes(value: object) -> dict[str, Any]:
    """Return an object's attributes, from its `__slots__` and its `__dict__`."""
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)  # it may be one string, so the names are read from the descriptors that it made
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    ]
    found = {}
    for name in slots:
        with suppress(AttributeError):  # the slot is empty
            found[name] = object.__getattribute__(value, name)
    table = getattr(value, "__dict__", {})
    return found | {name: child for name, child in table.items() if isinstance(name, str)}


def _tensors_in_attributes(value: Any, items: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return the public attributes that hold tensors and are not among `items`.

    A subclass of a container, or a tensor, can carry tensors as attributes beside its items.
    """
    held = {id(child) for _, child in items}
    return [
        (f".{name}", child)
        for name, child in getattr(value, "__dict__", {}).items()
        if not name.startswith("_") and id(child) not in held and _holds_tensors(child)
    ]


def _holds_tensors(value: Any) -> bool:
    children = [child for _, child in objects.items(value)] if issubclass(type(value), (dict, list, tuple)) else [value]
    return any(issubclass(type(child), (torch.Tensor, np.ndarray)) for child in children)


def _items(value: Any) -> list[tuple[str, Any]] | None:
    """Return a container's items, each with its path suffix, or None if the value is not a container."""
    if isinstance(value, Mapping):
        return [(f"[{objects.safe_repr(key)}]", child) for key, child in value.items()]
    fields = getattr(type(value), "_fields", None)
    if isinstance(value, tuple) and fields is not None:
        return [(f".{name}", child) for name, child in zip(fields, tuple.__iter__(value), strict=True)]
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=objects.safe_repr)
    if isinstance(value, (list, tuple, deque)):
        return [(f"[{index}]", child) for index, child in objects.items(value)]
    return None


def _children(value: Any) -> list[tuple[str, Any]] | None:
    """Return the values inside a value, each with its path suffix, or None if it is opaque."""
    items = _items(value)
    if items is not None:
        return items + _tensors_in_attributes(value, items)
    if isinstance(value, torch.nn.Module):
        return [(f".{name}", child) for name, child in value.state_dict().items()]
    if isinstance(value, CODE):
        return None
    # Any other object, such as a cache or a distribution. Its private flags may differ when compiled.
    public = dataclasses.is_dataclass(value)
    return [
        (f".{name}", child)
        for name, child in attributes(value).items()
        if not callable(child) and (public or not name.startswith("_") or not issubclass(type(child), (bool, *WORDS)))
    ] or None


def _children_or_none(value: Any) -> list[tuple[str, Any]] | None:
    """Return a value's children, or None if listing them raises, which makes the value opaque.

    Listing them runs the object's own code, as for a mapping that loads its items lazily.
    """
    try:
        return _children(value)
    except Exception:
        debug_log.note_error("listing a value's items")
        return None


def leaves(value: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each leaf: a tensor, an array, one of `NUMBERS` or `WORDS`, or an `Opaque`.

    An empty container yields `EMPTY`. `above` holds the ids of the enclosing values, to stop at cycles.
    """
    if not objects.is_readable(value):
        yield path, Opaque(type(value).__name__)
        return
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
        value = value.tolist()
    if isinstance(value, (torch.Tensor, np.ndarray, *NUMBERS, *WORDS)):
        yield path, value
        if type(value) is torch.Tensor and id(value) not in above:
            for step, child in _tensors_in_attributes(value, []):
                yield from leaves(child, path + step, (*above, id(value)))
        return
    if id(value) in above:
        return
    children = None
    if len(above) <= _MAX_DEPTH:
        children = _children_or_none(value)
    if children is None:
        yield path, Opaque(type(value).__name__)
    elif not children:
        yield path, EMPTY
    else:
        for step, child in children:
            yield from leaves(child, path + step, (*above, id(value)))


def tensors(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the path and value of each tensor in a value."""
    return ((where, leaf) for where, leaf in leaves(value, path) if isinstance(leaf, torch.Tensor))
