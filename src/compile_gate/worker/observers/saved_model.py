"""What is known of a model that a builder has saved and loaded."""

from collections.abc import Callable
from dataclasses import dataclass

from compile_gate.declare import Call
from compile_gate.schema.measurement import Event
from compile_gate.torch_compat.graph_shapes import GraphRun


@dataclass(frozen=True)
class SavedModel:
    """The figures of a builder's `BuiltModel`."""

    size_bytes: int | None
    load_s: float  # the time of its quickest load
    nodes: dict[str, float] | None
    fallbacks: tuple[Event, ...]
    check_call: Callable[[Call], None] | None  # None if it is not known which calls the model accepts
    graph_run: Callable[[Call], GraphRun] | None  # gives the shapes of its graph in a call
