"""Which nodes of the model each line of Inductor's generated Python runs."""

import functools
import itertools
import linecache
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch._inductor import ir, output_code

from compile_gate.torch_compat import graphs
from compile_gate.torch_compat.patches import replace

Keys = tuple[tuple[str, str], ...]  # of `NodeSource`s, one for each node that a kernel holds
_BUFFER = re.compile(r"\bbuf\d+\b")
_MAKES_ROOM = re.compile(r"empty_strided|alloc_from_pool|# reuse|# alias")
_COLLECTIVE = re.compile(r"torch\.ops\._c10d_functional\.(?!wait_tensor)")
_ONLY_MENTIONS = ("#", "del ", "assert", "return")


def _keys_of(buffer: Any) -> Keys:
    """A library's kernel is one node. The views on the way to it, and those in a fused kernel, cost nothing."""
    nodes = [buffer.origin_node] if isinstance(buffer, ir.ExternKernel) and buffer.origin_node else buffer.origins
    working = [node for node in nodes if node.op == "call_function" and not getattr(node.target, "is_view", False)]
    return tuple(graphs.source_of(node).key for node in working or nodes)


def _collectives(lowered: Any) -> dict[str, Keys]:
    """Most work in place, so their lines name no buffer of their own. They are known by their order."""
    scheduled = (each.node for each in lowered.scheduler.nodes)
    issuing = (each for each in scheduled if _COLLECTIVE.search(str(getattr(each, "python_kernel_name", ""))))
    return {f"collective{number}": (graphs.source_of(each.fx_node).key,) for number, each in enumerate(issuing)}


def watch(undo: ExitStack) -> dict[str, dict[str, Keys]]:
    """For each generated module, by its name, the nodes behind each buffer. They are cached with the graph."""
    found: dict[str, dict[str, Keys]] = {}
    graph_type: Any = output_code.CompiledFxGraph
    create, post_compile = graph_type.__init__, graph_type.post_compile

    @functools.wraps(create)
    def remember(graph: Any, function: Any, lowered: Any, *args: Any, **kwargs: Any) -> None:
        create(graph, function, lowered, *args, **kwargs)
        with suppress(Exception):  # the graph's time then has no lines, and the user's compile goes on
            graph.gate_buffers = {buffer.get_name(): _keys_of(buffer) for buffer in lowered.buffers} | _collectives(
                lowered
            )

    @functools.wraps(post_compile)
    def recall(graph: Any, *args: Any, **kwargs: Any) -> None:
        post_compile(graph, *args, **kwargs)
        found[graph.cache_key] = getattr(graph, "gate_buffers", {})

    replace(undo, graph_type, "__init__", remember)
    replace(undo, graph_type, "post_compile", recall)
    return found


def by_line(file: str, buffers: dict[str, Keys]) -> dict[int, Keys]:
    """A kernel is known by the buffers that it is the first to be given, which are those that it writes."""
    found, written, buffers = {}, set[str](), dict(buffers)
    collectives = (f"collective{number}" for number in itertools.count())
    for number, line in enumerate(linecache.getlines(file), 1):
        if _COLLECTIVE.search(line) and not line.lstrip().startswith(_ONLY_MENTIONS):
            found[number] = buffers.get(next(collectives), ())
            written.update(_BUFFER.findall(line))
        elif (names := _BUFFER.findall(line)) and not line.lstrip().startswith(_ONLY_MENTIONS):
            if _MAKES_ROOM.search(line):
                own = names[:1]
                # A kernel that computes one buffer and then another in its place is given only the second.
                if names[1:] and names[1] not in written:
                    buffers[names[0]] = buffers.get(names[0], ()) + buffers.get(names[1], ())
            else:
                own = [name for name in dict.fromkeys(names) if name not in written] or names[:1]
                written.update(names)
            found[number] = tuple(key for name in own for key in buffers.get(name, ()))
    return found


class Lines:
    """The lines of all generated modules that `watch` has seen."""

    def __init__(self, watched: dict[str, dict[str, Keys]]) -> None:
        self._watched = watched
        self._of_file = functools.cache(lambda file: by_line(file, watched[Path(file).stem]))
        self._stem = functools.cache(lambda file: Path(file).stem)

    def running(self, innermost_first: Iterable[tuple[str, int]]) -> Keys:
        generated = ((file, line) for file, line in innermost_first if self._stem(file) in self._watched)
        return next(filter(None, (self._of_file(file).get(line) for file, line in generated)), ())
