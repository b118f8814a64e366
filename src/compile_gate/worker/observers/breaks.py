"""Graph breaks, reported once per site, each with an identity that survives moved lines and renames."""

import dataclasses
import itertools
import re
from collections.abc import Iterator

from compile_gate.schema.measurement import Event
from compile_gate.text.wording import quote
from compile_gate.torch_compat import frames
from compile_gate.torch_compat.dynamo import CompiledFrame
from compile_gate.worker.observers.attached import Observers

_KIND = re.compile(r"^(?:Graph Break Reason: )?(.+)\n\s+Explanation: (.*)", re.MULTILINE)
_CONTEXT = re.compile(
    r"Developer debug context: (.*(?:\n\s+Exception:.*)?)"
)  # a backend's operator is on the next line
# These match only operations of Python, torch or a library, so that users can rename their own functions freely.
_OPERATIONS = (
    re.compile(r"call_method (?:Tensor|NumpyNdarray)Variable\(.*?\) (\w+)"),
    re.compile(r"^builtin (\w+)"),
    re.compile(r"\b((?:aten|prims)\.\w+)"),
    re.compile(r"module: [\w.]+, qualname: ([\w.]+)"),
    re.compile(r"<built-in (?:function|method) (\w+)"),
)
_NOT_BREAKS = ("recompile limit exceeded", "recompile_limit reached")
_BREAK_BY_DESIGN = ("/torch/distributed/fsdp/", "/torch/nn/parallel/distributed.py")


def _inside_libraries(stack: list[frames.Frame]) -> Iterator[frames.Frame]:
    """Return the frames below the innermost frame of model code, innermost first."""
    return itertools.takewhile(lambda frame: not frames.is_model_code(frame[0]), reversed(stack))


def kind_of(text: str) -> str:
    """Return the kind of graph break that Dynamo's message describes."""
    if found := _KIND.search(text):
        return found[1].strip()
    reason = re.search(r"Reason: (.*)", text)
    return re.sub(r"0x[0-9a-f]+|\d+", "N", (reason[1] if reason else text.partition("\n")[0]).strip())[:120]


def _operation(text: str) -> str:
    """Return the Python, torch or library operation that Dynamo's message names, or ""."""
    context = found[1] if (found := _CONTEXT.search(text)) else ""
    return next((match[1] for pattern in _OPERATIONS if (match := pattern.search(context))), "")


def sites(observers: Observers) -> list[tuple[Event, list[CompiledFrame]]]:
    """Return each graph break once, with the compiled frames that hit it.

    Dynamo reports the same break in each enclosing frame and on each recompile.
    """
    observers.dynamo.require("breaks")
    found: dict[object, tuple[Event, list[CompiledFrame]]] = {}
    for message in observers.dynamo.breaks:
        kind, operation = kind_of(message.text), _operation(message.text)
        if any(sign in message.text for sign in _NOT_BREAKS):
            continue
        innermost, own = message.stack[-1], frames.own(message.stack)
        details = [f"It happens in {quote(frames.shorten(innermost))}."] if innermost != own else []
        if "Skipping the function" in message.text or "results in a skip" in message.text:
            details.append("Dynamo cannot resume there, so the whole function runs eagerly.")
        event = frames.event(
            message.stack, kind, operation=operation, internal=frames.in_torch(innermost[0]), details=details
        )
        if any(sign in file for file, _ in _inside_libraries(message.stack) for sign in _BREAK_BY_DESIGN):
            event = dataclasses.replace(event, by_design=True)
        found.setdefault((own, innermost, kind, operation), (event, []))[1].extend(filter(None, [message.frame]))
    return list(found.values())


def read(observers: Observers) -> tuple[Event, ...]:
    """Return one event for each graph break."""
    return tuple(event for event, _ in sites(observers))
