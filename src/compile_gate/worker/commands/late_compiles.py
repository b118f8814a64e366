"""Collects what one process of a server compiles after the server is ready."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import get_args

from compile_gate.schema.measurement import Event, LateCompileKind
from compile_gate.text.wording import quote
from compile_gate.torch_compat import frames
from compile_gate.torch_compat.dynamo import DynamoWatch, Message
from compile_gate.worker.commands.readiness import Readiness
from compile_gate.worker.observers import recompiles

# A call that compiles several kinds is reported as the first of these, since a Dynamo compile causes the others.
_KINDS_BY_PRIORITY = get_args(LateCompileKind)


def _do_nothing() -> None:
    pass


def _as_recompile(call: Event, name: str, messages: Sequence[Message]) -> Event:
    """Return the event of a call that compiled a function again, at the line and with the reasons of that recompile."""
    recompile = recompiles.explain(messages, call.kind)
    details = [f"It compiles {quote(name)} again: {reason}." for reason in recompile.details]
    if call.location and call.location != recompile.location:
        details.append(f"It is called at {quote(call.location)}.")
    return dataclasses.replace(recompile, details=tuple(details), when=None)


class LateCompiles:
    """Collects the compiles that start once the server is ready, by kind and line. `save` is called after each.

    One call counts once, however many functions and kernels it compiles, so a graph break adds nothing here.
    """

    def __init__(self, readiness: Readiness, watch: DynamoWatch, save: Callable[[], None]) -> None:
        self._readiness = readiness
        self._watch = watch
        self._save = save
        self._thread = threading.local()
        self._lock = threading.Lock()
        self._events: list[tuple[Event, str]] = []  # each with the name of what was compiled

    def note(self, kind: LateCompileKind, name: str) -> None:
        """Take note of a compile that starts now, if the server is ready."""
        if not self._readiness.is_ready():
            return
        end_call = self.begin_call()
        details = [f"It compiles {quote(name)}."] if name else []
        self._thread.in_this_call.append((frames.event(frames.live(), kind, details=details), name))
        end_call()

    def begin_call(self) -> Callable[[], None]:
        """Count the compiles of this thread as one, until the returned function is called."""
        if getattr(self._thread, "in_this_call", None) is not None:
            return _do_nothing
        self._thread.in_this_call = []
        self._thread.earlier_recompiles = len(self._watch.recompiles)
        return self._end_call

    def _end_call(self) -> None:
        compiles: list[tuple[Event, str]] = self._thread.in_this_call
        self._thread.in_this_call = None
        if not compiles:
            return
        event, name = min(compiles, key=lambda compiled: _KINDS_BY_PRIORITY.index(compiled[0].kind))
        messages = self._watch.recompiles[self._thread.earlier_recompiles :]
        if messages and event.kind == "dynamo":
            event = _as_recompile(event, name, messages)
        with self._lock:
            self._events.append((event, name))
        self._save()

    def read(self) -> tuple[Event, ...]:
        """Return one event for each kind and line.

        At one line, Dynamo's compiles of the same function count once. Their number is not stable, since requests that
        arrive together may each compile, and the `recompiles` check counts them anyway.
        """
        with self._lock:
            events = list(self._events)
        names: dict[object, list[str]] = {}
        first: dict[object, Event] = {}
        for event, name in events:
            site = (event.kind, event.location)
            first.setdefault(site, event)
            at_the_site = names.setdefault(site, [])
            if event.kind != "dynamo" or name not in at_the_site:
                at_the_site.append(name)
        return tuple(dataclasses.replace(event, count=len(names[site])) for site, event in first.items())
