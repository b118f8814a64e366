"""Collectives, each at the user's line; and a rank's journal of them, which the engine reads while the rank runs."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from compile_gate.measure import frames
from compile_gate.measure.internals import kernel_sources, process_groups
from compile_gate.measure.observers.attached import Observers
from compile_gate.records.protocol import Issued, Membership

_OF_ANY_SIZE = ("all_to_all", "gather", "scatter")


class Places:
    """Says which line issues the collective that is running, also from within a compiled graph."""

    def __init__(self, observers: Observers) -> None:
        self._watch, self._lines = observers.dynamo, kernel_sources.Lines(observers.buffer_sources)
        self._run, self._issued_in_run = -1, list[str]()

    def _traced(self, kind: str, stack: list[frames.Frame]) -> tuple[frames.Frame, ...]:
        nodes = (self._watch.nodes.get(key) for key in self._lines.running(reversed(stack)))
        if found := [node.stack for node in nodes if node and node.stack]:
            return found[0]
        # Other backends than Inductor keep the order in which Dynamo captured them.
        if self._run != self._watch.runs:
            self._run, self._issued_in_run = self._watch.runs, []
        graph, earlier = self._watch.running, self._issued_in_run.count(kind)
        self._issued_in_run.append(kind)
        captured = [source.stack for name, source in graph.operators if name.startswith(kind)] if graph else []
        return captured[earlier] if earlier < len(captured) else ()

    def of(self, kind: str) -> frames.Frame | None:
        stack = frames.live()
        return frames.own([*stack, *self._traced(kind, stack)])


class Journal:
    def __init__(self, observers: Observers, membership: Membership | None) -> None:
        self._places, self._file = Places(observers), membership.journal if membership else ""

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._file:
            yield
            return
        with Path(self._file).open("a", encoding="utf-8", buffering=1) as file:

            def note(collective: process_groups.Collective) -> None:
                if (kind := collective.kind) not in process_groups.BETWEEN_TWO:
                    line = self._places.of(kind)
                    issued = Issued(
                        group=collective.group.group_name,
                        ranks=tuple(dist.get_process_group_ranks(collective.group)),
                        size_bytes=None if kind in _OF_ANY_SIZE else collective.size_bytes,
                        event=frames.event([line] if line else [], kind),
                    )
                    file.write(json.dumps(dataclasses.asdict(issued)) + "\n")

            with process_groups.listening(note):
                yield
