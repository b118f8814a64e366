"""The sizes that are dynamic in the graphs, and those that were meant to be dynamic but were specialised."""

from compile_gate.schema.measurement import Event, Shapes
from compile_gate.torch_compat import frames
from compile_gate.worker.observers.attached import Observers

_MAX_NAMES = 50


def read(observers: Observers) -> Shapes:
    """Return the names of the dynamic sizes, and an event at the line that specialised each of the others."""
    dynamic: set[str] = set()
    specialised: dict[str, Event] = {}
    for symbol in observers.dynamo.symbols:
        if symbol.stack is None:
            dynamic.add(symbol.name)
        else:
            specialised.setdefault(symbol.name, frames.event(symbol.stack, "specialised", operation=symbol.name))
    return Shapes(
        dynamic=tuple(sorted(dynamic)[:_MAX_NAMES]),
        specialised=tuple(specialised[name] for name in sorted(specialised)[:_MAX_NAMES]),
    )
