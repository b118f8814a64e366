"""Detection of the ways in which a compiled build silently runs eagerly."""

import re

from compile_gate.errors import GateError
from compile_gate.schema.measurement import Event
from compile_gate.text.wording import quote
from compile_gate.torch_compat import frames, logs
from compile_gate.worker.observers import recompiles
from compile_gate.worker.observers.attached import Observers

_TOOLCHAIN = re.compile("InvalidCxxCompiler|TritonMissing")


def _suppressed(error: BaseException) -> Event:
    """Return the event for an error that Dynamo suppressed. A missing compiler is the machine's fault, and raises."""
    text = f"{type(error).__name__}: {error}"
    if _TOOLCHAIN.search(text):
        raise GateError(f"The C++ compiler or Triton is missing: {frames.headline(text)}")
    return frames.of_exception(error, "suppressed", [quote(frames.headline(text))])


def _nothing_ran(warnings: list[str]) -> Event:
    """Return the event for a build that ran no graph, with the first warnings that may say why."""
    distinct = list(dict.fromkeys(warnings))
    details = [f"A warning said: {quote(frames.headline(text))}" for text in distinct[:2]]
    return Event(kind="nothing", details=tuple(details))


def read(observers: Observers) -> tuple[Event, ...]:
    """Return an event for each recompile limit hit and each suppressed error, and one if no graph ran at all."""
    watch = observers.dynamo
    events = [recompiles.explain([message], "limit") for message in watch.limits]
    events += [_suppressed(error) for error in watch.suppressed]
    for message in watch.breaks:
        backend_error = logs.graph_break(message.text).backend_error
        if backend_error is not None:
            details = [quote(frames.headline(backend_error))]
            events.append(frames.event(message.stack, "suppressed", details=details))
    if not watch.runs_in_calls and not observers.captures.replays:
        events.append(_nothing_ran(observers.warnings))
    first_at_site: dict[object, Event] = {}
    for event in events:
        first_at_site.setdefault((event.kind, event.file, event.line), event)
    return tuple(first_at_site.values())


def in_the_runtime(observers: Observers) -> tuple[Event, ...] | None:
    """Return the nodes that another runtime runs elsewhere than it was asked to, or None for a model of torch's."""
    if observers.saved_model is None or observers.packages:
        return None
    return observers.saved_model.fallbacks
