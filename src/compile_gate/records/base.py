"""What every record and error builds on."""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


VERSION = "1.0.0"
SCHEMA_VERSION = 1

RIGHT = ("numerics", "gradients", "state", "randomness")
COMPILED = ("fallback", "graph_breaks", "recompiles", "cudagraphs", "host_syncs")
COST = ("kernels", "memory", "flops", "compile_cost", "latency", "speedup", "custom")
CHECKS = (*RIGHT, *COMPILED, *COST, "baseline")
TIMED = frozenset({"latency", "speedup"})


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """Subclasses are frozen, keyword-only dataclasses."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class Location(Record):
    """A line in a file, relative to the project's root."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class GateError(Exception):
    """Ends the command with one message and no traceback."""

    exit_code = 3


class UsageError(GateError):
    """The command line, or a config, suite, baseline or results file, is wrong."""

    exit_code = 2


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known word or else lists some."""
    choices = list(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f" Did you mean {close[0]!r}?"
    if not choices:
        return ""
    return f" Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}."


def quote(text: object) -> str:
    """Mark a name or a piece of code in a message. Renderers show what stands between backticks as code."""
    return "`" + " ".join(str(text).replace("`", "'").split()) + "`"


def plural(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
