"""A rank's graphs without shapes and constants, in which ranks may well differ."""

import functools

from compile_gate.schema.measurement import Event
from compile_gate.torch_compat import frames
from compile_gate.worker.observers.attached import Observers


def read(observers: Observers) -> tuple[Event, ...]:
    """The operators in order. A graph that was only compiled again stands once."""
    event = functools.cache(frames.event)
    graphs = (tuple(event(source.stack, name) for name, source in each.operators) for each in observers.dynamo.graphs)
    return tuple(operator for graph in dict.fromkeys(graphs) for operator in graph)
