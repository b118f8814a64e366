"""The operators of a rank's graphs, for comparing ranks. Shapes and constants may differ, so they are left out."""

import functools
import itertools

from compile_gate.schema.measurement import Event
from compile_gate.torch_compat import frames
from compile_gate.worker.observers.attached import Observers


def read(observers: Observers) -> tuple[Event, ...]:
    """Return the operators of all graphs in order. A recompiled graph with the same operators is listed once."""
    event = functools.cache(frames.event)
    outlines = []
    for graph in observers.dynamo.graphs:
        outlines.append(tuple(event(source.stack, name) for name, source in graph.operators))
    return tuple(itertools.chain.from_iterable(dict.fromkeys(outlines)))
