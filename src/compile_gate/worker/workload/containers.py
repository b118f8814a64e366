"""Restores the queues, lists and dicts that a workload keeps on its objects, in its closures and in its globals.

A container that is filled once and then left alone is a cache, and emptying it would make every pass pay for filling
it. So one is restored only if it behaves like a queue: it is a deque, it lost items, or it changed in two passes. The
other attributes of its owner, which may be the queue's position or flags, are then restored with it.
"""

import collections
import operator
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

from compile_gate.worker.workload import objects
from compile_gate.worker.workload.reach import (
    ABSENT,
    DATA,
    MAX_DEPTH,
    MUTABLE,
    Attributes,
    Variables,
    children,
    is_container,
    owners,
)


def _items(container: Any) -> list[Any]:
    """Return a container's items, or a dict's keys followed by its values."""
    pairs = list(objects.items(container))
    keys = [key for key, _ in pairs] if isinstance(container, dict) else []
    return keys + [value for _, value in pairs]


class Contents:
    """A shallow snapshot of one dict, list, deque or set."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self._saved = _items(container)

    def changed(self) -> bool:
        now = _items(self.container)
        return len(now) != len(self._saved) or not all(map(operator.is_, now, self._saved))

    def is_consumed(self) -> bool:
        """Whether the container changed as only a queue does: it lost items, or it is a deque and changed at all."""
        if isinstance(self.container, deque):
            return self.changed()
        return len(_items(self.container)) < len(self._saved)

    def restore(self) -> None:
        self.container.clear()
        if isinstance(self.container, dict):
            half = len(self._saved) // 2
            for key, value in zip(self._saved[:half], self._saved[half:], strict=True):
                self.container[key] = value
        elif isinstance(self.container, set):
            self.container.update(self._saved)
        else:
            self.container.extend(self._saved)


def _nested_contents(value: Any, seen: set[int], depth: int = 0) -> Iterator[Contents]:
    """Yield a snapshot of each mutable container in a value, down to `MAX_DEPTH`."""
    if is_container(value) and id(value) not in seen and depth <= MAX_DEPTH:
        seen.add(id(value))
        if isinstance(value, MUTABLE):
            yield Contents(value)
        for _, child in children(value):
            yield from _nested_contents(child, seen, depth + 1)


class Snapshot:
    """The value of one variable, with the contents of the containers in it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.contents = list(_nested_contents(value, set()))

    def differs_from(self, value: Any) -> bool:
        """Whether `value` is another object than the saved one, or a container in it has changed."""
        return value is not self.value or any(contents.changed() for contents in self.contents)


class _Owner:
    """An object or a function that may keep a queue."""

    def __init__(self, variables: Attributes | Variables) -> None:
        self._variables = variables
        self._start = self._last = self._snapshots()
        self._changes: Counter[str] = Counter()  # for each variable, the number of passes that changed it
        self._keeps_a_queue = False
        self.restored: set[str] = set()

    def _snapshots(self) -> dict[str, Snapshot]:
        return collections.defaultdict(
            lambda: Snapshot(ABSENT), {name: Snapshot(value) for name, value in self._variables.read().items()}
        )

    def learn(self) -> None:
        """Find what the last pass changed, and add to `restored` the variables that belong to a queue."""
        now = self._variables.read()
        changed = [name for name, value in now.items() if self._last[name].differs_from(value)]
        if not changed:
            return
        self._changes.update(changed)
        for name in changed:
            repeatedly = self._changes[name] > 1 and is_container(now[name])
            is_a_deque = issubclass(type(now[name]), deque)
            consumed = is_a_deque or any(contents.is_consumed() for contents in self._start[name].contents)
            self._keeps_a_queue |= repeatedly or consumed
            if consumed:
                self.restored.add(name)
        if self._keeps_a_queue:
            # If the owner has also built an object, such as a CUDA graph, variables that it set only once are kept.
            only_data = all(issubclass(type(now.get(name)), DATA) for name in self._changes)
            self.restored |= {name for name, passes in self._changes.items() if only_data or passes > 1}
        self._last = self._snapshots()

    def restore(self) -> None:
        for name in self.restored:
            self._variables.write(name, self._start[name].value)
            for contents in self._start[name].contents:
                contents.restore()


class Queues:
    """Finds and restores the queues of all objects and functions that can be reached from `roots`."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._owners = [_Owner(variables) for _, variables in owners(roots)]
        self._restoring: list[_Owner] = []

    def learn(self) -> bool:
        """Find what the last pass changed, and return whether more variables are restored from now on."""
        before = sum(len(owner.restored) for owner in self._restoring)
        for owner in self._owners:
            owner.learn()
        self._restoring = [owner for owner in self._owners if owner.restored]
        return sum(len(owner.restored) for owner in self._restoring) > before

    def restore(self) -> None:
        for owner in self._restoring:
            owner.restore()
