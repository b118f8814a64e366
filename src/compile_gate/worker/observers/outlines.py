"""The operators of a rank's graphs, for comparing ranks. Shapes and constants may differ, so they are left out."""

import functools

from compile_gate.schema.measurement import Event
from compile_gate.torch_compat import frames
from compile_gate.worker.observers.attached import Observers


def read(observers: Observers) -> tuple[Event, ...]:
    """Return the operators of all graphs in order. A recompiled graph with the same operators is listed once."""
    event = functools.cache(frames.event)
    graphs = (tuple(event(source.stack, name) for name, source in graph.operators) for graph in observers.dynamo.graphs)
    return tuple(operator for graph in dict.fromkeys(graphs) for operator in graph)
