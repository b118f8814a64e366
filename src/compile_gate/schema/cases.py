"""Descriptions of cases that hold no user code, and the ways to select among them."""

import heapq
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import field

from compile_gate.errors import UsageError
from compile_gate.schema.record import Location, Record
from compile_gate.schema.variants import DEFAULT_COMPILER, EAGER_BUILDER, Builder, Variant, builder_named
from compile_gate.text.masking import mask_arguments

MAX_CASES = 100_000
_REGION_ID = re.compile(r"(commands/[\w.+-]+)/")


class CommandSpec(Record):
    """A user's command, and the numbers to read from what it prints."""

    run: tuple[str, ...]
    values: dict[str, str] = field(default_factory=dict)  # regular expressions, by name
    calls: int | None = None
    regions: tuple[str, ...] | None = None  # patterns; None selects all
    ready: str | None = None  # for a server: a regular expression for the line that it prints once it is ready
    client: tuple[str, ...] = ()


class CaseSpec(Record):
    """The description of one case. For a command, `suite_file` is the config that declares it."""

    id: str
    suite_file: str
    location: Location
    mode: str = "default"
    devices: tuple[str, ...] = ("cpu", "cuda")
    requires: tuple[str, ...] = ()
    timeout_s: float | None = None
    eager_only: bool = False
    exclusive: bool = False
    ranks: int | None = None
    simulate: bool = False
    compiler: str = DEFAULT_COMPILER.name
    command: CommandSpec | None = None
    is_region: bool = False  # a compiled callable of a command, which is replayed in that command's processes

    @property
    def processes(self) -> int:
        """The number of processes in each build."""
        if self.simulate or not self.ranks:
            return 1
        return self.ranks

    def builder(self, variant: Variant) -> Builder:
        """Return the builder of one variant of the case."""
        return builder_named(self.compiler) if variant.compiled else EAGER_BUILDER

    def definition(self, process_group: str | None) -> dict[str, str]:
        """Return the part of the case's definition that is known before the case is built."""
        definition = {}
        if self.eager_only:
            definition["eager_only"] = str(self.eager_only)
        if self.ranks is not None:
            definition["ranks"] = str(self.ranks)
        if process_group is not None:
            definition["process_group"] = process_group
        if self.compiler != DEFAULT_COMPILER.name:
            definition["compiler"] = self.compiler
        if self.is_region:
            definition["region"] = str(self.is_region)
        if self.command:
            if self.command.calls is not None:
                definition["command_calls"] = str(self.command.calls)
            definition["command"] = shlex.join(mask_arguments(self.command.run))
            if self.command.client:
                definition["client"] = shlex.join(mask_arguments(self.command.client))
            value_names = ", ".join(self.command.values)
            if value_names:
                definition["values"] = value_names
        return definition


def suite_name(file_name: str) -> str:
    return file_name.removeprefix("gate_").removesuffix(".py")


def matches(pattern: str, text: str) -> bool:
    """Whether the pattern covers the whole text. Only `*` is special."""
    first, *rest = pattern.split("*")
    if not rest:
        return pattern == text
    *middle, last = rest
    position = len(first)
    end = len(text) - len(last)
    if position > end or not text.startswith(first) or not text.endswith(last):
        return False
    for part in middle:
        found = text.find(part, position, end)
        if found < 0:
            return False
        position = found + len(part)
    return True


def command_of(case_id: str) -> str | None:
    """Return `commands/NAME` for the id of a region, `commands/NAME/REGION`, and None for any other id."""
    found = _REGION_ID.match(case_id)
    return found[1] if found else None


def pick(pattern: str, ids: Sequence[str]) -> list[str]:
    """Return the ids that a pattern selects: an equal id, else whole matches, else ids that contain it.

    The id of a command selects its regions too.
    """
    if pattern in ids:
        return [case_id for case_id in ids if case_id == pattern or command_of(case_id) == pattern]
    whole_matches = [case_id for case_id in ids if matches(pattern, case_id)]
    if whole_matches:
        return whole_matches
    return [case_id for case_id in ids if matches(f"*{pattern}*", case_id)]


class Shard(Record):
    """Part `index` of `count` parts of the cases. `index` counts from 1."""

    index: int
    count: int

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count <= MAX_CASES:
            raise ValueError(f"a shard is I/N with 1 <= I <= N <= {MAX_CASES}, not {self}")

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @classmethod
    def parse(cls, text: str) -> "Shard":
        try:
            index, count = map(int, text.split("/"))
            return cls(index=index, count=count)
        except ValueError:
            raise UsageError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}.") from None

    def take(self, seconds: Mapping[str, float]) -> list[str]:
        """Return this shard's ids, given how long each case takes. Every machine gets the same split.

        The cases are dealt from the longest down, each to the shard that has the least so far. Cases of equal length
        go round in the order of their ids, which spreads a grid's heavy ones.
        """
        loads = [(0.0, index) for index in range(1, self.count + 1)]
        taken = []
        for case_id in sorted(seconds, key=lambda case_id: (-seconds[case_id], case_id)):
            load, index = loads[0]
            heapq.heapreplace(loads, (load + seconds[case_id], index))
            if index == self.index:
                taken.append(case_id)
        return taken
