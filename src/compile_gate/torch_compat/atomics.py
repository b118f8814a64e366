"""Finds the kernels of Inductor's that sum with atomic adds, and so in another order in each run."""

import re
from contextlib import ExitStack

from compile_gate.torch_compat import inductor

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
    inductor.watch_sources(undo, "atomic_adds", lambda source: names.extend(kernels_with_atomic_adds(source)))
    return names
