"""Python side effects: the numbers, strings and containers that a pass changes on the objects in its reach.

A cache is filled once and then left alone, and it is no fault if only one build fills it. Nothing in the code marks a
cache, so `_is_a_cache` goes by how a variable changes, by what it holds, and by its name.
"""

import enum
import re
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from compile_gate.schema.values import Difference
from compile_gate.text.wording import plural
from compile_gate.worker.values.keys import END, Key
from compile_gate.worker.workload import objects, reach
from compile_gate.worker.workload.containers import Snapshot

_NAMES_A_CACHE = re.compile(r"cache|memo(?!ry)|(?<![a-z])(?:lru|hits|miss(?:es)?|warned)(?![a-z])", re.IGNORECASE)
_PLAIN = (bool, int, float, str, np.generic, enum.Enum, type(None))
_UNSET, _OBJECT = "unset", "an object"
_MAX_DEPTH, _MAX_ENTRIES = 3, 200  # for one variable
# A count may depend on values, and so on rounding. The compiled build loses part of it if it moves by less than this.
_SHARE_OF_A_COUNT = 0.9


@dataclass(frozen=True)
class VariableEntry:
    """A value as it is shown. `count` is an integer's value, or a container's length."""

    text: str
    count: int | None = None


@dataclass(frozen=True)
class EntryChange:
    """What one pass did to one entry of a variable."""

    before: VariableEntry
    after: VariableEntry

    @property
    def step(self) -> int | None:
        return None if self.before.count is None or self.after.count is None else self.after.count - self.before.count


@dataclass
class Effects:
    """Paths name entries: a variable, or something that a container in it holds."""

    start: dict[str, VariableEntry] = field(default_factory=dict)
    owners: set[str] = field(default_factory=set)
    passes: list[dict[str, EntryChange]] = field(default_factory=list)
    variables: dict[str, tuple[str, str]] = field(default_factory=dict)  # of each changed path: its owner and its name
    keeps_changing: set[tuple[str, str]] = field(default_factory=set)
    filled: set[tuple[str, str]] = field(default_factory=set)  # variables that gained objects, or entries under keys
    changed_while_drawing: set[str] = field(default_factory=set)


def _entries(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, VariableEntry]]:
    if value is reach.ABSENT:
        return
    if issubclass(type(value), _PLAIN):
        yield path, VariableEntry(objects.safe_repr(value)[:200], value if type(value) is int else None)
    elif reach.is_container(value):
        length = objects.length(value)
        yield path, VariableEntry(plural(length, "item"), length)
        if depth < _MAX_DEPTH and length <= _MAX_ENTRIES and not isinstance(value, set):
            for key, child in reach.children(value):
                if isinstance(key, (str, int)):
                    yield from _entries(f"{path}[{key!r}]", child, depth + 1)
    else:
        yield path, VariableEntry(_OBJECT)


def _stored(value: Any, depth: int = 0) -> int:
    """How many things of the kinds that caches hold are in it: objects, and entries whose keys are not names."""
    if value is reach.ABSENT or issubclass(type(value), _PLAIN) or depth > _MAX_DEPTH:
        return 0
    if not reach.is_container(value):
        return 1
    keys = [key for key, _ in objects.items(value)] if isinstance(value, dict) else []
    keyed = sum(not (type(key) is str and key.isidentifier()) for key in keys)
    return keyed + sum(_stored(child, depth + 1) for _, child in reach.children(value))


class _Seen:
    """One variable, at one moment."""

    def __init__(self, path: str, value: Any) -> None:
        self.snapshot, self.entries, self.stored = Snapshot(value), dict(_entries(path, value)), _stored(value)


def _is_a_librarys(variables: reach.Attributes | reach.Variables) -> bool:
    owner = variables.owner
    is_a_definition = issubclass(type(owner), (type, types.ModuleType, types.FunctionType))
    return not reach.is_the_users(owner if is_a_definition else type(owner))


class EffectWatch:
    """Call `begin` before the first call of a pass, and `end` after the last."""

    def __init__(self, roots: Mapping[str, Any], effects: Effects) -> None:
        self._effects, self._owners = effects, dict(reversed(list(reach.owners(roots, to_read=True))))
        self._roots = {id(root) for root in roots.values()}
        self._of_libraries = {path for path, variables in self._owners.items() if _is_a_librarys(variables)}
        functions = (variables for variables in self._owners.values() if isinstance(variables, reach.Variables))
        self._named_by_the_user = {name for function in functions for name in function.names_in_code()}
        self._seen: dict[tuple[str, str], _Seen] = {}
        self._restored: set[tuple[str, str]] = set()
        self._look()
        effects.owners = set(self._owners)
        effects.start = {path: entry for seen in self._seen.values() for path, entry in seen.entries.items()}

    def _is_internal(self, path: str, name: str) -> bool:
        """Whether a variable is a library's own business, which often depends on whether the code is compiled.

        Of a library's object, only public attributes count: those of a module or of declared state, and those that the
        user's code names.
        """
        if path not in self._of_libraries:
            return False
        owner = self._owners[path].owner
        is_state = isinstance(owner, (nn.Module, *reach.STANDARD_OWNERS)) or id(owner) in self._roots
        return name.startswith("_") or not (is_state or name in self._named_by_the_user)

    def _look(self) -> dict[tuple[str, str], _Seen]:
        """Bring `_seen` up to date, and return the earlier state of the variables that changed."""
        earlier = {}
        for owner, variables in self._owners.items():
            for name, value in variables.read().items():
                seen = self._seen.get((owner, name))
                if not self._is_internal(owner, name) and (seen is None or seen.snapshot.differs_from(value)):
                    earlier[owner, name] = seen or _Seen("", reach.ABSENT)
                    self._seen[owner, name] = _Seen(f"{owner}.{name}", value)
        return earlier

    def begin(self) -> None:
        self._restored = set(self._look())

    def end(self, *, drawing: bool) -> None:
        effects, changes = self._effects, {}
        for variable, before in self._look().items():
            after = self._seen[variable]
            if after.stored > before.stored:
                effects.filled.add(variable)
            for path, entry in after.entries.items():
                if (was := before.entries.get(path, VariableEntry(_UNSET))) != entry and entry.text != _OBJECT:
                    changes[path], effects.variables[path] = EntryChange(was, entry), variable
            if effects.passes and variable not in self._restored and before.entries and not drawing:
                effects.keeps_changing.add(variable)
        if drawing:
            effects.changed_while_drawing |= changes.keys()
        else:
            effects.passes.append(changes)


def _is_a_cache(path: str, eager: Effects, compiled: Effects) -> bool:
    owner, name = variable = eager.variables[path]
    if _NAMES_A_CACHE.search(path):
        return True
    if variable in eager.keeps_changing:
        return False
    # What is set once beside a cache that only eager fills, such as its length, belongs to that cache.
    one_sided = eager.filled - eager.keeps_changing - compiled.filled
    return name[:1] == "_" or variable in eager.filled or any(owner == other for other, _ in one_sided)


def _is_watched(path: str, eager: Effects, compiled: Effects) -> bool:
    """Whether the compiled build has the same place at all."""
    owner, name = eager.variables[path]
    parent = path.rpartition("[")[0]
    is_new = path not in eager.start and (
        owner in compiled.owners if path == f"{owner}.{name}" else parent in compiled.start
    )
    return path in compiled.start or is_new


def _lost(path: str, eager: Effects, compiled: Effects, random: bool) -> tuple[int, EntryChange] | None:
    """The first pass in which the compiled build lost a change, and what it did there instead."""
    theirs = [each.get(path) for each in eager.passes]
    now = compiled.start.get(path, VariableEntry(_UNSET))
    if random and path in compiled.changed_while_drawing and not any(path in each for each in compiled.passes):
        return None  # the builds draw other numbers, and so may take other branches
    steps = {change.step if change else None for change in theirs}
    for index, (want, changes) in enumerate(zip(theirs, compiled.passes, strict=False)):
        got = changes.get(path, EntryChange(now, now))
        now = got.after
        if want is None or any(change and change.after == now for change in theirs[index:]):
            continue
        steady_count = len(steps) == 1 and not random and want.step and got.step is not None
        if path not in changes or (steady_count and (got.step or 0) / (want.step or 1) < _SHARE_OF_A_COUNT):
            return index, got
    return None


def differences(compiled: Effects, eager: Effects, random: bool) -> Iterator[Difference]:
    """At most one for each variable."""
    paths: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, variable in eager.variables.items():
        if _is_watched(path, eager, compiled) and not _is_a_cache(path, eager, compiled):
            paths[variable].append(path)
    for candidates in paths.values():
        for path in candidates:
            if found := _lost(path, eager, compiled, random):
                index, got = found
                want = eager.passes[index][path]
                yield Difference(
                    place=Key("state", END, path).place(index),
                    kind="lost",
                    compiled_change=(got.before.text, got.after.text),
                    eager_change=(want.before.text, want.after.text),
                )
                break
