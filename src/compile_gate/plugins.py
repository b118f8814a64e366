"""What a plugin imports to add a builder or a check. Importing this loads no torch.

A plugin is a module that the config's `plugins` names. It has a dict `BUILDERS`, a dict `CHECKS`, or both, each from a
name to a function. It runs only in the processes that measure.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from compile_gate.declare import Call, DeclarationError, Metric, Workload

if TYPE_CHECKING:
    import torch

__all__ = [
    "BuildContext",
    "BuildFunction",
    "BuiltModel",
    "CheckFunction",
    "CheckResult",
    "CheckedBuild",
    "DeclarationError",
    "ExportError",
    "Problem",
    "RuntimeFallback",
    "Stack",
]

Stack = Sequence[tuple[str, int]]  # files and lines, outermost first. Reports show the innermost of the user's own.


class BuildContext(Protocol):
    """The argument of a builder."""

    @property
    def workload(self) -> Workload:
        """What the case's factory returned."""

    @property
    def module(self) -> torch.nn.Module:
        """The workload's function as a module, which is what exporters take."""

    @property
    def example(self) -> Call:
        """The declared call to trace with. It is the largest, since an exporter may take a size of 1 as static."""

    @property
    def device(self) -> torch.device:
        """The device that the case runs on."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """The `options`, `mode`, `dynamic` and `fullgraph` that `@case` was given."""

    @property
    def folder(self) -> Path:
        """An empty folder to save the model in. It lasts as long as the case runs."""

    @property
    def earlier_folder(self) -> Path | None:
        """For a build that is only timed, the folder of a finished build of the same model, which it may load."""


@dataclass(frozen=True)
class RuntimeFallback:
    """A node that a runtime runs somewhere else than it was asked to, such as the operator "Erf" on "the CPU"."""

    operator: str
    runs_on: str
    stack: Stack = ()


@dataclass(frozen=True)
class BuiltModel:
    """What a builder returns for a model that it has saved.

    Args:
        load: Loads the model, and returns a function that takes and returns what the workload's does. It is timed.
        files: The model's files, whose size is gated.
        program: The exported program. Its operators are gated, and its dynamic sizes are varied.
        check_call: Raises `ValueError` for a call that the model does not accept. By default, `program` decides.
        nodes: How often one call runs each kind of node.
        fallbacks: The nodes that do not run where they should.
    """

    load: Callable[[], Callable[..., Any]]
    _: KW_ONLY
    files: Sequence[Path] = ()
    program: torch.export.ExportedProgram | None = None
    check_call: Callable[[Call], None] | None = None
    nodes: Mapping[str, float] | None = None
    fallbacks: Sequence[RuntimeFallback] = ()


class ExportError(Exception):
    """Raised by a builder for a model that it cannot build, which fails the check `fallback` at the user's line.

    Write `raise ExportError from error` for an exception from tracing the model, whose traceback has that line.
    """

    def __init__(self, message: str = "", stack: Stack = ()) -> None:
        super().__init__(message)
        self.stack = stack


class BuildFunction(Protocol):
    """A builder, which `@case(compiler=...)` chooses by its name in `BUILDERS`."""

    def __call__(self, context: BuildContext, /) -> Callable[..., Any] | BuiltModel:
        """Return what is called in place of the workload's function."""


class CheckedBuild(Protocol):
    """The argument of a check: the gated build of a case or a region, once it has warmed up."""

    @property
    def workload(self) -> Workload:
        """What the case's factory returned, or the callable and the calls of a region."""

    @property
    def device(self) -> torch.device:
        """The device that the case runs on."""

    @property
    def options(self) -> Mapping[str, Any]:
        """The `options` of the check's rule for this case."""

    def run(self) -> list[Any]:
        """Make the workload's calls from their start, and return a copy of each one's output."""

    def kernels(self) -> dict[str, float]:
        """Return how often one call runs each kernel, by its full name. For another runtime, these are its nodes."""


@dataclass(frozen=True)
class Problem:
    """A fault that a check has found. It fails the case, and no baseline accepts it."""

    message: str
    _: KW_ONLY
    fix: str = ""
    stack: Stack = ()


@dataclass(frozen=True)
class CheckResult:
    """What a check has found in one case. Its `metrics` are stored in the baseline, and gated like a workload's own."""

    metrics: Mapping[str, Metric | float] = field(default_factory=dict)
    problems: Sequence[Problem] = ()


class CheckFunction(Protocol):
    """A check, which reports, rules and flags know by its name in `CHECKS`."""

    def __call__(self, build: CheckedBuild, /) -> CheckResult | None:
        """Return what the check found, or None if it does not apply to this case."""
