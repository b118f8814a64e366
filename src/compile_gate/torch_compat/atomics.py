"""Finds the kernels of Inductor's that sum with atomic adds, and so in another order in each run."""

import functools
import re
from contextlib import ExitStack
from typing import Any

import torch

from compile_gate.torch_compat import hooks
from compile_gate.torch_compat.patches import replace

_KERNEL_DEFINITION = re.compile(r"^(\w+) = async_compile\.", re.MULTILINE)


def kernels_with_atomic_adds(source: str) -> list[str]:
    """Return the names of those kernels in a graph's generated code. A name lists the operators that were fused."""
    if "atomic_add" not in source:
        return []
    _, *parts = _KERNEL_DEFINITION.split(source)
    return [name for name, body in zip(parts[::2], parts[1::2], strict=True) if "atomic_add" in body]


def watch(undo: ExitStack) -> list[str]:
    """Return a list that gets the name of each such kernel, whether it is compiled or loaded from the cache."""
    names: list[str] = []

    def wrap_post_compile(changes: ExitStack) -> None:
        graph_type: Any = torch._inductor.output_code.CompiledFxGraph
        post_compile = graph_type.post_compile

        @functools.wraps(post_compile)
        def note(graph: Any, *args: Any, **kwargs: Any) -> None:
            with hooks.guard("atomic_adds"):
                names.extend(kernels_with_atomic_adds(graph.source_code or ""))
            post_compile(graph, *args, **kwargs)

        replace(changes, graph_type, "post_compile", note)

    hooks.install("atomic_adds", undo, wrap_post_compile)
    return names
