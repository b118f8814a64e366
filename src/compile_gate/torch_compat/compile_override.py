"""Puts another function in the place of `torch.compile`, for the calls that do not come from torch's own operators."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from compile_gate.torch_compat import frames, hooks
from compile_gate.torch_compat.patches import replace


def override_compile(undo: ExitStack, instead: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Call `instead` with the model and the keywords of each `torch.compile`, until `undo` closes.

    While it runs, `torch.compile` is torch's own. So it is for `torch.cond` and its like, which compile themselves.
    """
    original = torch.compile

    @functools.wraps(original)
    def overridden(model: Any = None, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_code
        if frames.in_torch(caller.co_filename) and caller is not torch.nn.Module.compile.__code__:
            return original(model, **keywords)
        if model is None:  # it is used as a decorator
            return functools.partial(overridden, **keywords)
        with ExitStack() as meanwhile:
            replace(meanwhile, torch, "compile", original)
            return instead(model, keywords)

    replace(undo, torch, "compile", overridden)


def _report_unmarked_backends(undo: ExitStack, backend_type: Any, report: Callable[[], None]) -> None:
    """Mark each new backend of this type, and call `report` when one without the mark compiles a graph."""
    create, compile_graph = backend_type.__init__, backend_type.__call__

    def create_marked(backend: Any, *args: Any, **kwargs: Any) -> None:
        create(backend, *args, **kwargs)
        backend.seen_by_compile_gate = True

    def compile_watched(backend: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(backend, "seen_by_compile_gate"):
            report()
        return compile_graph(backend, *args, **kwargs)

    replace(undo, backend_type, "__init__", create_marked)
    replace(undo, backend_type, "__call__", compile_watched)


def report_earlier_compiles(undo: ExitStack, report: Callable[[], None]) -> None:
    """Call `report` for each graph that is compiled for a `torch.compile` from before now, until `undo` closes."""
    hooks.require("earlier_compiles")
    for backend_type in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
        _report_unmarked_backends(undo, backend_type, report)
