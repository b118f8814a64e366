"""Records and compares Python side effects: the numbers, strings and containers that a pass changes.

All objects that can be reached from the workload are watched.

A cache is filled once and then left alone, and it is not a fault if only one build fills it. Nothing in the code marks
a cache, so `_is_a_cache` guesses from how a variable changes, what it holds, and its name.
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

_CACHE_NAME = re.compile(r"cache|memo(?!ry)|(?<![a-z])(?:lru|hits|miss(?:es)?|warned)(?![a-z])", re.IGNORECASE)
_PLAIN = (bool, int, float, str, np.generic, enum.Enum, type(None))
_UNSET, _OBJECT = "unset", "an object"
_MAX_DEPTH, _MAX_ENTRIES = 3, 200  # for one variable
# A counter may depend on tensor values, and so on rounding. Its update counts as lost only if the compiled build moves
# it by less than this share of eager's step.
_MIN_COUNT_RATIO = 0.9


@dataclass(frozen=True)
class VariableEntry:
    """A Python value as reports show it. `count` is an integer's value, or a container's length."""

    text: str
    count: int | None = None


@dataclass(frozen=True)
class EntryChange:
    """What one pass did to one entry of a variable."""

    before: VariableEntry
    after: VariableEntry

    @property
    def step(self) -> int | None:
        """The change in `count`, or None if either side has no count."""
        if self.before.count is None or self.after.count is None:
            return None
        return self.after.count - self.before.count


@dataclass
class Effects:
    """The Python side effects of one build, pass by pass.

    A path names an entry, which is a variable or an item of a container in that variable.
    """

    start: dict[str, VariableEntry] = field(default_factory=dict)
    owners: set[str] = field(default_factory=set)
    passes: list[dict[str, EntryChange]] = field(default_factory=list)
    variables: dict[str, tuple[str, str]] = field(default_factory=dict)  # of each changed path: its owner and its name
    keeps_changing: set[tuple[str, str]] = field(default_factory=set)
    filled: set[tuple[str, str]] = field(default_factory=set)  # variables that gained objects, or entries under keys
    changed_while_drawing: set[str] = field(default_factory=set)


def _entries(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, VariableEntry]]:
    """Yield the path and entry of a value, and those of the items in it if it is a small container."""
    if value is reach.ABSENT:
        return
    if issubclass(type(value), _PLAIN):
        count = value if type(value) is int else None
        yield path, VariableEntry(objects.safe_repr(value)[:200], count)
    elif reach.is_container(value):
        length = objects.length(value)
        yield path, VariableEntry(plural(length, "item"), length)
        if depth < _MAX_DEPTH and length <= _MAX_ENTRIES and not isinstance(value, set):
            for key, child in reach.children(value):
                if isinstance(key, (str, int)):
                    yield from _entries(f"{path}[{key!r}]", child, depth + 1)
    else:
        yield path, VariableEntry(_OBJECT)


def _count_cache_items(value: Any, depth: int = 0) -> int:
    """Count what looks like cached data in a value: objects, and dict entries whose keys are not identifiers."""
    if value is reach.ABSENT or issubclass(type(value), _PLAIN) or depth > _MAX_DEPTH:
        return 0
    if not reach.is_container(value):
        return 1
    keys = []
    if isinstance(value, dict):
        keys = [key for key, _ in objects.items(value)]
    keyed = sum(not (type(key) is str and key.isidentifier()) for key in keys)
    return keyed + sum(_count_cache_items(child, depth + 1) for _, child in reach.children(value))


class _VariableState:
    """The state of one variable at one moment."""

    def __init__(self, path: str, value: Any) -> None:
        self.snapshot = Snapshot(value)
        self.entries = dict(_entries(path, value))
        self.cache_items = _count_cache_items(value)


def _belongs_to_library(variables: reach.Attributes | reach.Variables) -> bool:
    owner = variables.owner
    is_a_definition = issubclass(type(owner), (type, types.ModuleType, types.FunctionType))
    return not reach.is_the_users(owner if is_a_definition else type(owner))


class EffectWatch:
    """Records into `effects` how each pass changes Python variables.

    Call `begin` before the first call of a pass, and `end` after the last.
    """

    def __init__(self, roots: Mapping[str, Any], effects: Effects) -> None:
        self._effects = effects
        owners = list(reach.owners(roots, to_read=True))
        self._owners = dict(reversed(owners))  # of two owners with the same path, the first is kept
        self._roots = {id(root) for root in roots.values()}
        self._of_libraries = {path for path, variables in self._owners.items() if _belongs_to_library(variables)}
        self._named_by_the_user: set[str] = set()
        for variables in self._owners.values():
            if isinstance(variables, reach.Variables):
                self._named_by_the_user |= variables.names_in_code()
        self._seen: dict[tuple[str, str], _VariableState] = {}
        self._restored: set[tuple[str, str]] = set()
        self._look()
        effects.owners = set(self._owners)
        effects.start = {}
        for seen in self._seen.values():
            effects.start.update(seen.entries)

    def _is_internal(self, path: str, name: str) -> bool:
        """Whether a variable is internal to a library. Such variables often depend on whether the code is compiled.

        On a library's object, only public attributes are watched: those of an `nn.Module` or of declared state, and
        those that the user's code names.
        """
        if path not in self._of_libraries:
            return False
        owner = self._owners[path].owner
        is_state = isinstance(owner, (nn.Module, *reach.STANDARD_OWNERS)) or id(owner) in self._roots
        return name.startswith("_") or not (is_state or name in self._named_by_the_user)

    def _look(self) -> dict[tuple[str, str], _VariableState]:
        """Bring `_seen` up to date, and return the earlier state of the variables that changed."""
        earlier = {}
        for owner, variables in self._owners.items():
            for name, value in variables.read().items():
                seen = self._seen.get((owner, name))
                if not self._is_internal(owner, name) and (seen is None or seen.snapshot.differs_from(value)):
                    earlier[owner, name] = seen or _VariableState("", reach.ABSENT)
                    self._seen[owner, name] = _VariableState(f"{owner}.{name}", value)
        return earlier

    def begin(self) -> None:
        """Note which variables changed between passes, which means that they were restored."""
        self._restored = set(self._look())

    def end(self, *, drawing: bool) -> None:
        """Record what the pass changed. `drawing` says that the pass was made without reseeding."""
        effects = self._effects
        changes = {}
        for variable, before in self._look().items():
            after = self._seen[variable]
            if after.cache_items > before.cache_items:
                effects.filled.add(variable)
            for path, entry in after.entries.items():
                was = before.entries.get(path, VariableEntry(_UNSET))
                if was != entry and entry.text != _OBJECT:
                    changes[path] = EntryChange(was, entry)
                    effects.variables[path] = variable
            if effects.passes and variable not in self._restored and before.entries and not drawing:
                effects.keeps_changing.add(variable)
        if drawing:
            effects.changed_while_drawing |= changes.keys()
        else:
            effects.passes.append(changes)


def _is_a_cache(path: str, eager: Effects, compiled: Effects) -> bool:
    """Whether an entry that eager changed looks like part of a cache."""
    variable = eager.variables[path]
    owner, name = variable
    if _CACHE_NAME.search(path):
        return True
    if variable in eager.keeps_changing:
        return False
    # If only eager fills a cache of this owner, all of the owner's variables that are set once count as part of it.
    one_sided = eager.filled - eager.keeps_changing - compiled.filled
    return name[:1] == "_" or variable in eager.filled or any(owner == other for other, _ in one_sided)


def _is_watched(path: str, eager: Effects, compiled: Effects) -> bool:
    """Whether the compiled build has this entry too, or the object or container to which eager added it."""
    owner, name = eager.variables[path]
    if path in compiled.start:
        return True
    if path in eager.start:
        return False
    if path == f"{owner}.{name}":
        return owner in compiled.owners
    container = path.rpartition("[")[0]
    return container in compiled.start


def _first_lost_change(path: str, eager: Effects, compiled: Effects, is_random: bool) -> tuple[int, EntryChange] | None:
    """Return the first pass in which the compiled build lost one of eager's changes, and what it did instead."""
    eager_changes = [pass_changes.get(path) for pass_changes in eager.passes]
    now = compiled.start.get(path, VariableEntry(_UNSET))
    if (
        is_random
        and path in compiled.changed_while_drawing
        and not any(path in pass_changes for pass_changes in compiled.passes)
    ):
        return None  # the builds draw different random numbers, and so may take different branches
    steps = {change.step if change else None for change in eager_changes}
    for index, (want, changes) in enumerate(zip(eager_changes, compiled.passes, strict=False)):
        got = changes.get(path, EntryChange(now, now))
        now = got.after
        # Nothing is lost if the compiled value is the one that eager has after this pass or a later one.
        if want is None or any(change and change.after == now for change in eager_changes[index:]):
            continue
        if path not in changes:
            return index, got
        counts_steadily = len(steps) == 1 and not is_random
        if counts_steadily and want.step and got.step is not None and got.step / want.step < _MIN_COUNT_RATIO:
            return index, got
    return None


def differences(compiled: Effects, eager: Effects, is_random: bool) -> Iterator[Difference]:
    """Yield the side effects that eager has and the compiled build lost, at most one for each variable."""
    paths: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, variable in eager.variables.items():
        if _is_watched(path, eager, compiled) and not _is_a_cache(path, eager, compiled):
            paths[variable].append(path)
    for candidates in paths.values():
        for path in candidates:
            found = _first_lost_change(path, eager, compiled, is_random)
            if found:
                index, got = found
                want = eager.passes[index][path]
                yield Difference(
                    place=Key("state", END, path).place(index),
                    kind="lost",
                    compiled_change=(got.before.text, got.after.text),
                    eager_change=(want.before.text, want.after.text),
                )
                break
