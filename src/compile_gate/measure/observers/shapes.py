"""Which sizes the graphs leave open, and which were meant to be open and got fixed."""

from compile_gate.measure import frames
from compile_gate.measure.observers.attached import Observers
from compile_gate.records.measurement import Event, Shapes

_MAX_NAMES = 50


def read(observers: Observers) -> Shapes:
    observers.dynamo.require("shapes")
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
