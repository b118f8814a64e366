"""Finds the Python objects and functions that can be reached from a workload, each with a path that names it."""

import collections
import functools
import inspect
import itertools
import queue
import sys
import threading
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from compile_gate.system import debug_log
from compile_gate.torch_compat import frames, modules
from compile_gate.worker.workload import objects, trees

MUTABLE = (dict, list, deque, set)
CONTAINERS = (*MUTABLE, tuple)
DATA = (*CONTAINERS, torch.Tensor, np.ndarray, *trees.NUMBERS, *trees.WORDS)
ABSENT = object()
# These limit the search, which may run into a data set or a vocabulary.
MAX_DEPTH = 8
_MAX_CHILDREN = 1000
_MAX_OBJECTS = 200_000
STANDARD_OWNERS = (types.SimpleNamespace, collections.UserList, collections.UserDict, queue.Queue)
_SHARED_BETWEEN_THREADS = (threading.Thread, threading.Condition, type(threading.Lock()), type(threading.RLock()))


def is_container(value: Any) -> bool:
    """Whether a value's real type is one of `CONTAINERS`. A proxy that only claims to be one does not count."""
    return issubclass(type(value), CONTAINERS)


def children(container: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's first `_MAX_CHILDREN` items, each with its key or its index."""
    return itertools.islice(objects.items(container), _MAX_CHILDREN)


def _module_name_of(definition: Any) -> str:
    """Return the name of the Python module in which a class or a function was defined."""
    return str(getattr(definition, "__module__", ""))


def is_the_users(value: Any) -> bool:
    """Whether a Python module, a class or a function is the project's own."""
    home = value if inspect.ismodule(value) else sys.modules.get(_module_name_of(value))
    file = getattr(home, "__dict__", {}).get("__file__")
    return not frames.is_library(file or "<")  # a name such as "<string>" counts as a library's


class Attributes:
    """Reads and writes the attributes of an object."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self._table = getattr(owner, "__dict__", {})
        self._hidden: Collection[str] = frozenset()
        if isinstance(owner, nn.Module):
            self._hidden = modules.BUILT_IN_ATTRIBUTES

    def read(self) -> dict[str, Any]:
        table = self._table or trees.attributes(self.owner)
        names = (name for name in table if isinstance(name, str) and name not in self._hidden)
        return {name: table[name] for name in names if not name.startswith("__")}

    def write(self, name: str, value: Any) -> None:
        if value is ABSENT:
            self._table.pop(name, None)
        else:
            self._table[name] = value


class Variables:
    """Reads and writes the variables that a function closes over, and the globals that it names."""

    def __init__(self, function: Any) -> None:
        self.owner = function
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._globals = function.__globals__
        self._names = [name for name in function.__code__.co_names if name in self._globals]

    def read(self) -> dict[str, Any]:
        found = {name: self._globals[name] for name in self._names if name in self._globals}
        for name, cell in self._cells.items():
            with suppress(ValueError):  # the cell is empty
                found[name] = cell.cell_contents
        return found

    def names_in_code(self) -> set[str]:
        """Return the names of all attributes and globals that the function's code mentions."""
        found: set[str] = set()
        codes = [self.owner.__code__]
        while codes:
            code = codes.pop()
            found.update(code.co_names)
            codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        return found

    def write(self, name: str, value: Any) -> None:
        if value is not ABSENT and name in self._cells:
            self._cells[name].cell_contents = value
        elif value is not ABSENT:
            self._globals[name] = value


def _has_variables(value: Any) -> bool:
    """Whether a value is an object whose attributes may be watched and restored."""
    package = _module_name_of(type(value)).partition(".")[0]
    if not isinstance(getattr(value, "__dict__", None), dict) or isinstance(value, (torch.optim.Optimizer, *DATA)):
        return False
    held_types = map(type, vars(value).values())
    if threading.active_count() > 1 and any(issubclass(kind, _SHARED_BETWEEN_THREADS) for kind in held_types):
        return False
    return isinstance(value, (nn.Module, *STANDARD_OWNERS)) or package not in (*sys.stdlib_module_names, "torch")


def _inspect_value(value: Any, to_read: bool) -> tuple[Attributes | Variables | None, list[tuple[str, Any]]]:
    """Return a value's variables, if it has any, and the other values that it refers to, each with a path suffix."""
    if is_container(value):
        items = []
        for key, child in children(value):
            step = f"[{key!r}]" if isinstance(key, (str, int)) else "[]"
            items.append((step, child))
        return None, items
    if isinstance(value, functools.partial):
        return None, [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    if inspect.ismethod(value):
        name = getattr(value, "__name__", "__func__")  # a method may be bound to a partial, which has no name
        return None, [("", value.__self__), (f".{name}", value.__func__)]
    if inspect.isfunction(value):
        variables = None
        if not frames.is_library(value.__code__.co_filename):
            variables = Variables(value)
        return variables, [("", getattr(value, "__wrapped__", None))]
    is_namespace = inspect.ismodule(value) or isinstance(value, type)
    if is_namespace or not _has_variables(value):
        definition = value if is_namespace else type(value)
        if to_read and is_the_users(definition):
            return Attributes(value), []
        return None, []
    others: list[tuple[str, Any]] = [
        (f".{name}", member) for name, member in vars(type(value)).items() if inspect.isfunction(member)
    ]
    if isinstance(value, nn.Module):
        others += [(f".{name}", child) for name, child in value.named_children()]
        for table in modules.hook_tables(value):
            others += [(".hook", hook) for hook in table.values() if to_read]
    if to_read:
        others.append((".__class__", type(value)))
    return Attributes(value), others


def _may_have_children(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, type) or not issubclass(kind, (*trees.NUMBERS, *trees.WORDS))


def owners(roots: Mapping[str, Any], *, to_read: bool = False) -> Iterator[tuple[str, Attributes | Variables]]:
    """Yield the path and the variables of each object and function that can be reached from `roots`.

    `to_read` adds those whose variables are never restored: classes, Python modules, hooks and objects with slots.
    """
    waiting = deque(roots.items())
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # kept alive, so that no other value gets its id
        try:
            variables, others = _inspect_value(value, to_read)
            if variables:
                others += [(f".{name}", child) for name, child in variables.read().items()]
        except Exception:  # the object's own code raised, so it is left alone
            debug_log.note_error("looking into one of the workload's objects")
            continue
        if variables:
            yield modules.plain_name(path), variables
        waiting += ((path + step, child) for step, child in others if _may_have_children(child))
