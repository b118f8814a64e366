"""Cases as the gate knows them without running any user code, and how they are picked."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import field

from compile_gate.errors import UsageError
from compile_gate.schema.record import Location, Record
from compile_gate.text.masking import mask_arguments

MAX_CASES = 100_000


class CommandSpec(Record):
    run: tuple[str, ...]
    values: dict[str, str] = field(default_factory=dict)  # patterns, by name


class CaseSpec(Record):
    """A command's `suite_file` is the config that declares it."""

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
    compiler: str = "compile"
    command: CommandSpec | None = None

    @property
    def processes(self) -> int:
        """For each build."""
        return 1 if self.simulate else self.ranks or 1

    def definition(self, process_group: str | None) -> dict[str, str]:
        """The part of its definition that is known before it is built."""
        known = {
            "eager_only": self.eager_only or None,
            "ranks": self.ranks,
            "process_group": process_group,
            "compiler": None if self.compiler == "compile" else self.compiler,
            "command": self.command and shlex.join(mask_arguments(self.command.run)),
            "values": (self.command and ", ".join(self.command.values)) or None,
        }
        return {name: str(value) for name, value in known.items() if value is not None}


def suite_name(file_name: str) -> str:
    return file_name.removeprefix("gate_").removesuffix(".py")


def matches(pattern: str, text: str) -> bool:
    """Whether the pattern covers the whole text. Only `*` is special."""
    first, *rest = pattern.split("*")
    if not rest:
        return pattern == text
    *middle, last = rest
    at, end = len(first), len(text) - len(last)
    if at > end or not text.startswith(first) or not text.endswith(last):
        return False
    for part in middle:
        found = text.find(part, at, end)
        if found < 0:
            return False
        at = found + len(part)
    return True


def pick(pattern: str, ids: Sequence[str]) -> list[str]:
    """The ids that a pattern names: those that it matches whole, else those that contain it."""
    if pattern in ids:
        return [pattern]
    return [each for each in ids if matches(pattern, each)] or [each for each in ids if matches(f"*{pattern}*", each)]


class Shard(Record):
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

    def take(self, ids: Iterable[str]) -> list[str]:
        """Deal the sorted ids out in turn: even, the same everywhere, and a grid's heavy cases are spread."""
        return sorted(ids)[self.index - 1 :: self.count]
