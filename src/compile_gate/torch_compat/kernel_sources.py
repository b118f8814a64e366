"""A map from each line of Inductor's generated Python to the model's graph nodes that it runs."""

import functools
import itertools
import linecache
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from compile_gate.system import debug_log
from compile_gate.torch_compat import graphs, hooks
from compile_gate.torch_compat.patches import replace

Keys = tuple[tuple[str, str], ...]  # the `NodeSource.key` of each node in a kernel
_BUFFER = re.compile(r"\bbuf\d+\b")
_ALLOCATION = re.compile(r"empty_strided|alloc_from_pool|# reuse|# alias")
_COLLECTIVE = re.compile(r"torch\.ops\._c10d_functional\.(?!wait_tensor)")
_NON_COMPUTING_PREFIXES = ("#", "del ", "assert", "return")


def _keys_of(buffer: Any) -> Keys:
    """Return the keys of the nodes that compute a buffer.

    An external kernel counts as one node. Views cost nothing, whether they lead to such a kernel or are part of a fused
    one, so they are left out unless there is no other node.
    """
    nodes = buffer.origins
    if isinstance(buffer, torch._inductor.ir.ExternKernel) and buffer.origin_node:
        nodes = [buffer.origin_node]
    working = [node for node in nodes if node.op == "call_function" and not getattr(node.target, "is_view", False)]
    return tuple(graphs.source_of(node).key for node in working or nodes)


def _collectives(lowered: Any) -> dict[str, Keys]:
    """Return the source of each collective, under a name that gives its position among the graph's collectives.

    Most collectives work in place, so their lines name no buffer of their own.
    """
    scheduled = (entry.node for entry in lowered.scheduler.nodes)
    issuing = (node for node in scheduled if _COLLECTIVE.search(str(getattr(node, "python_kernel_name", ""))))
    return {f"collective{number}": (graphs.source_of(node.fx_node).key,) for number, node in enumerate(issuing)}


def watch(undo: ExitStack) -> dict[str, dict[str, Keys]]:
    """Return a dict that fills with the nodes behind each buffer, under the name of each generated module.

    The nodes are stored on the compiled graph, so they are cached with it.
    """
    found: dict[str, dict[str, Keys]] = {}
    hooks.install("kernel_sources", undo, lambda changes: _collect_buffers(changes, found))
    return found


def _collect_buffers(undo: ExitStack, found: dict[str, dict[str, Keys]]) -> None:
    graph_type: Any = torch._inductor.output_code.CompiledFxGraph
    create, post_compile = graph_type.__init__, graph_type.post_compile

    @functools.wraps(create)
    def remember(graph: Any, *args: Any, **kwargs: Any) -> None:
        create(graph, *args, **kwargs)
        # After an error the user's compile goes on, and this graph's time is just not split by line.
        with debug_log.ignoring_errors("finding the lines of a graph's kernels"):
            lowered = args[1]
            buffers = {buffer.get_name(): _keys_of(buffer) for buffer in lowered.buffers}
            graph.gate_buffers = buffers | _collectives(lowered)

    @functools.wraps(post_compile)
    def recall(graph: Any, *args: Any, **kwargs: Any) -> None:
        post_compile(graph, *args, **kwargs)
        with hooks.guard("kernel_sources"):
            found[graph.cache_key] = getattr(graph, "gate_buffers", {})

    replace(undo, graph_type, "__init__", remember)
    replace(undo, graph_type, "post_compile", recall)


def by_line(file: str, buffers: dict[str, Keys]) -> dict[int, Keys]:
    """Return the keys of the nodes that each line of a generated file runs, by line number.

    A kernel is identified by the buffers that it is the first to be given, since those are the ones that it writes.
    """
    found: dict[int, Keys] = {}
    written: set[str] = set()
    buffers = dict(buffers)
    collectives = itertools.count()
    for number, line in enumerate(linecache.getlines(file), 1):
        if line.lstrip().startswith(_NON_COMPUTING_PREFIXES):
            continue
        names = _BUFFER.findall(line)
        if _COLLECTIVE.search(line):
            found[number] = buffers.get(f"collective{next(collectives)}", ())
            written.update(names)
        elif names and _ALLOCATION.search(line):
            # A kernel that computes one buffer and then another in its place is given only the second.
            if len(names) > 1 and names[1] not in written:
                buffers[names[0]] = buffers.get(names[0], ()) + buffers.get(names[1], ())
            found[number] = buffers.get(names[0], ())
        elif names:
            new_names = [name for name in dict.fromkeys(names) if name not in written]
            written.update(names)
            found[number] = ()
            for name in new_names or names[:1]:
                found[number] += buffers.get(name, ())
    return found


class Lines:
    """A lookup of the nodes behind the lines of all generated modules that `watch` has seen."""

    def __init__(self, watched: dict[str, dict[str, Keys]]) -> None:
        self._watched = watched
        self._of_file = functools.cache(lambda file: by_line(file, watched[Path(file).stem]))
        self._stem = functools.cache(lambda file: Path(file).stem)

    def running(self, innermost_first: Iterable[tuple[str, int]]) -> Keys:
        """Return the keys for the innermost generated line of a stack that has any."""
        for file, line in innermost_first:
            if self._stem(file) not in self._watched:
                continue
            keys = self._of_file(file).get(line)
            if keys:
                return keys
        return ()
