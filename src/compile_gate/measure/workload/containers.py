"""Restoring the queues, lists and dicts that a workload keeps on its objects, in its closures and in its globals.

A container that is filled once and then left alone is a cache, and emptying it would make every pass pay for filling
it. So one is restored only if it behaves like a queue: it is a deque, it lost items, or it changed in two passes. The
other attributes of its owner, which may be the queue's position or flags, are then restored with it.
"""

import collections
import functools
import inspect
import itertools
import operator
import queue
import sys
import threading
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from compile_gate.measure import frames
from compile_gate.measure.internals import modules
from compile_gate.measure.workload import trees

MUTABLE = (dict, list, deque, set)
_CONTAINERS = (*MUTABLE, tuple)
_DATA = (*_CONTAINERS, torch.Tensor, np.ndarray, *trees.NUMBERS, *trees.WORDS)
_STANDARD_OWNERS = (types.SimpleNamespace, collections.UserList, collections.UserDict, queue.Queue)
_SHARED_BETWEEN_THREADS = (threading.Thread, threading.Condition, type(threading.Lock()), type(threading.RLock()))
# These bound the search, which may come upon a data set or a vocabulary.
_MAX_DEPTH, _MAX_CHILDREN, _MAX_OBJECTS = 8, 1000, 200_000
_ABSENT = object()


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _children(container: Any) -> Iterable[Any]:
    return itertools.islice(container.values() if isinstance(container, dict) else container, _MAX_CHILDREN)


class Contents:
    """What one dict, list, deque or set refers to."""

    def __init__(self, container: Any) -> None:
        self.container, self._saved = container, _items(container)

    def changed(self) -> bool:
        now = _items(self.container)
        return len(now) != len(self._saved) or not all(map(operator.is_, now, self._saved))

    def is_consumed(self) -> bool:
        """Whether it changed as only a queue does."""
        if isinstance(self.container, deque):
            return self.changed()
        return len(_items(self.container)) < len(self._saved)

    def restore(self) -> None:
        self.container.clear()
        if isinstance(self.container, dict):
            half = len(self._saved) // 2
            for key, value in zip(self._saved[:half], self._saved[half:], strict=True):
                self.container[key] = value
        else:
            (self.container.update if isinstance(self.container, set) else self.container.extend)(self._saved)


def _nested(value: Any, seen: set[int], depth: int = 0) -> Iterator[Contents]:
    if isinstance(value, _CONTAINERS) and id(value) not in seen and depth <= _MAX_DEPTH:
        seen.add(id(value))
        if isinstance(value, MUTABLE):
            yield Contents(value)
        for child in _children(value):
            yield from _nested(child, seen, depth + 1)


class _Snapshot:
    """The value of one variable, with the contents of the containers in it."""

    def __init__(self, value: Any) -> None:
        self.value, self.contents = value, list(_nested(value, set()))

    def differs_from(self, value: Any) -> bool:
        return value is not self.value or any(each.changed() for each in self.contents)


class _Attributes:
    """The variables of an object."""

    def __init__(self, owner: object) -> None:
        self._table = vars(owner)
        self._hidden = modules.BUILT_IN_ATTRIBUTES if isinstance(owner, nn.Module) else frozenset()

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in self._table.items() if name not in self._hidden}

    def write(self, name: str, value: Any) -> None:
        if value is _ABSENT:
            self._table.pop(name, None)
        else:
            self._table[name] = value


class _Variables:
    """The variables that a function closes over, and the globals that it names."""

    def __init__(self, function: Any) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._globals = function.__globals__
        self._names = [name for name in function.__code__.co_names if name in self._globals]

    def read(self) -> dict[str, Any]:
        found = {name: self._globals[name] for name in self._names if name in self._globals}
        for name, cell in self._cells.items():
            with suppress(ValueError):  # the cell is empty
                found[name] = cell.cell_contents
        return found

    def write(self, name: str, value: Any) -> None:
        if value is not _ABSENT and name in self._cells:
            self._cells[name].cell_contents = value
        elif value is not _ABSENT:
            self._globals[name] = value


class _Owner:
    """An object or a function that may keep a queue."""

    def __init__(self, variables: _Attributes | _Variables) -> None:
        self._variables = variables
        self._start = self._last = self._snapshots()
        self._changes: Counter[str] = Counter()  # for each variable, the number of passes that changed it
        self._keeps_a_queue = False
        self.restored: set[str] = set()

    def _snapshots(self) -> dict[str, _Snapshot]:
        return collections.defaultdict(
            lambda: _Snapshot(_ABSENT), {name: _Snapshot(value) for name, value in self._variables.read().items()}
        )

    def learn(self) -> None:
        now = self._variables.read()
        changed = [name for name, value in now.items() if self._last[name].differs_from(value)]
        if not changed:
            return
        self._changes.update(changed)
        for name in changed:
            repeatedly = self._changes[name] > 1 and isinstance(now[name], _CONTAINERS)
            consumed = isinstance(now[name], deque) or any(each.is_consumed() for each in self._start[name].contents)
            self._keeps_a_queue |= repeatedly or consumed
            if consumed:
                self.restored.add(name)
        if self._keeps_a_queue:
            # An owner that has also built something, such as a CUDA graph, keeps all that it set only once.
            only_data = all(isinstance(now.get(name), _DATA) for name in self._changes)
            self.restored |= {name for name, passes in self._changes.items() if only_data or passes > 1}
        self._last = self._snapshots()

    def restore(self) -> None:
        for name in self.restored:
            self._variables.write(name, self._start[name].value)
            for contents in self._start[name].contents:
                contents.restore()


def _may_own_a_queue(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    if not isinstance(getattr(value, "__dict__", None), dict) or isinstance(value, (torch.optim.Optimizer, *_DATA)):
        return False
    if threading.active_count() > 1 and any(isinstance(each, _SHARED_BETWEEN_THREADS) for each in vars(value).values()):
        return False
    return isinstance(value, (nn.Module, *_STANDARD_OWNERS)) or package not in (*sys.stdlib_module_names, "torch")


def _look_into(value: Any) -> tuple[_Attributes | _Variables | None, list[Any]]:
    """The variables that a value has, if any, and the other values that it leads to."""
    if isinstance(value, _CONTAINERS):
        return None, list(_children(value))
    if isinstance(value, functools.partial):
        return None, [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return None, [value.__self__, value.__func__]
    if inspect.isfunction(value):
        own = not frames.is_library(value.__code__.co_filename)
        return _Variables(value) if own else None, [getattr(value, "__wrapped__", None)]
    if not _may_own_a_queue(value):
        return None, []
    methods = [each for each in vars(type(value)).values() if inspect.isfunction(each)]
    return _Attributes(value), [*methods, *(value.children() if isinstance(value, nn.Module) else ())]


class Queues:
    """All owners that can be reached from some values."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._owners: list[_Owner] = []
        self._restoring: list[_Owner] = []
        waiting = deque(roots)
        seen: dict[int, Any] = {}
        while waiting and len(seen) < _MAX_OBJECTS:
            if id(value := waiting.popleft()) in seen:
                continue
            seen[id(value)] = value  # kept alive, so that no other value gets its id
            variables, others = _look_into(value)
            if variables:
                self._owners.append(_Owner(variables))
                others += variables.read().values()
            waiting += (other for other in others if not isinstance(other, (*trees.NUMBERS, *trees.WORDS)))

    def learn(self) -> bool:
        """Look at what the last pass changed. Returns whether more is restored from now on."""
        before = sum(len(owner.restored) for owner in self._restoring)
        for owner in self._owners:
            owner.learn()
        self._restoring = [owner for owner in self._owners if owner.restored]
        return sum(len(owner.restored) for owner in self._restoring) > before

    def restore(self) -> None:
        for owner in self._restoring:
            owner.restore()
