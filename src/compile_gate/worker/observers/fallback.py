"""Detection of the ways in which a compiled build silently runs eagerly."""

import re

from compile_gate.errors import GateError
from compile_gate.schema.measurement import Event
from compile_gate.text.wording import quote
from compile_gate.torch_compat import frames
from compile_gate.worker.observers import breaks, recompiles
from compile_gate.worker.observers.attached import Observers

_TOOLCHAIN = re.compile("InvalidCxxCompiler|TritonMissing")


def read(observers: Observers) -> tuple[Event, ...]:
    """Return an event for each recompile limit hit and each suppressed error, and one if no graph ran at all."""
    watch, warning_texts = observers.dynamo, observers.warnings
    watch.require("fallbacks")
    found = [recompiles.explain([message], "limit") for message in watch.limits]
    for error in watch.suppressed:
        text = f"{type(error).__name__}: {error}"
        if _TOOLCHAIN.search(text):
            raise GateError(f"The C++ compiler or Triton is missing: {frames.headline(text)}")
        found.append(frames.of_exception(error, "suppressed", [quote(frames.headline(text))]))
    for message in watch.breaks:
        if breaks.kind_of(message.text).startswith("Backend compiler"):
            reason = message.text.partition("Explanation:")[2]
            found.append(frames.event(message.stack, "suppressed", details=[quote(frames.headline(reason))]))
    if not watch.runs_in_calls and not observers.captures.replays:
        details = (f"A warning said: {quote(frames.headline(text))}" for text in list(dict.fromkeys(warning_texts))[:2])
        found.append(Event(kind="nothing", details=tuple(details)))
    return tuple({(event.kind, event.file, event.line): event for event in reversed(found)}.values())[::-1]
