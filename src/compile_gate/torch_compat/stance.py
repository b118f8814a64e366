"""Hooks that keep an eager build eager, and detect compiled code that still runs in it."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from contextlib import ExitStack

import torch

from compile_gate.torch_compat import entry_points, hooks
from compile_gate.torch_compat.patches import replace


def force_eager(undo: ExitStack) -> None:
    """Run eagerly until `undo` closes. The stance is one global, so the user's own `set_stance` is switched off."""

    def force(changes: ExitStack) -> None:
        changes.enter_context(torch.compiler.set_stance("force_eager"))
        entry_points.lock_stance(torch._dynamo, functools.partial(replace, changes))

    hooks.install("force_eager", undo, force)


def report_compiled_runs(undo: ExitStack, report: Callable[[], None]) -> None:
    """Call `report` whenever code runs that is already compiled, since such code ignores the stance.

    That is an AOTInductor package, a function from `aot_compile`, or a graph of Inductor's that is called directly.
    """

    def wrap_runners(changes: ExitStack) -> None:
        patch = functools.partial(replace, changes)
        for name in entry_points.IGNORING_THE_STANCE:
            if importlib.util.find_spec(name):
                entry_points.report_compiled_runs(importlib.import_module(name), patch, report)

    hooks.install("compiled_runs", undo, wrap_runners)
