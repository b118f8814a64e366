"""Counts the operators that Dynamo captured, and finds the line with the most of each."""

import ast
import functools
import linecache
from collections import Counter
from collections.abc import Sequence

from compile_gate.schema.measurement import Event
from compile_gate.system import debug_log
from compile_gate.text.wording import quote
from compile_gate.torch_compat import frames
from compile_gate.torch_compat.dynamo import Graph

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)
# A line that a graph holds this often, for one module and from one stack, is more than a few calls in a row.
_MANY_TIMES = 8


def counts(graphs: Sequence[Graph]) -> dict[str, float]:
    """Return how often the graphs hold each operator that gives a tensor."""
    found = Counter(name for graph in graphs for name, _ in graph.operators)
    return dict(sorted(found.items()))


@functools.cache
def _loops_in(file: str) -> list[range]:
    with debug_log.ignoring_errors(f"looking for loops in {file}"):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        return [range(node.lineno, (node.end_lineno or 0) + 1) for node in nodes if isinstance(node, _LOOPS)]
    return []


def _innermost_loop(stack: Sequence[frames.Frame]) -> frames.Frame | None:
    for file, line in reversed(stack):
        starts = [loop.start for loop in _loops_in(file) if line in loop] if frames.is_model_code(file) else []
        if starts:
            return file, max(starts)
    return None


def busiest(graphs: Sequence[Graph]) -> tuple[Event, ...]:
    """Return an event for each operator, at the line that has the most of it. A detail names a loop that repeats it."""
    by_line: Counter[tuple[str, frames.Frame | None]] = Counter()
    stacks = {}
    repeats: Counter[tuple[str, frames.Frame | None]] = Counter()
    for graph in graphs:
        for (name, source), count in Counter(graph.operators).items():
            site = (name, frames.own(source.stack))
            by_line[site] += count
            if count > repeats[site]:
                repeats[site], stacks[site] = count, source.stack
    events: dict[str, Event] = {}
    for site, count in by_line.most_common():
        name = site[0]
        if name in events:
            continue
        loop = _innermost_loop(stacks[site]) if repeats[site] >= _MANY_TIMES else None
        details = [f"Dynamo unrolls the loop at {quote(frames.shorten(loop))}."] if loop else []
        events[name] = frames.event(stacks[site], name, count=count, details=details)
    return tuple(events.values())
