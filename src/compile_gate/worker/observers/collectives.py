"""A rank's log file of its collectives, which the engine reads while the rank runs."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from compile_gate.schema.protocol import Issued, Membership
from compile_gate.torch_compat import frames, process_groups
from compile_gate.worker.observers.attached import Observers

_UNEVEN_KINDS = ("all_to_all", "gather", "scatter")  # their sizes may differ between ranks


class Journal:
    """The writer of a rank's log of collectives. It does nothing unless `membership` names a log file."""

    def __init__(self, observers: Observers, membership: Membership | None) -> None:
        self._watch = observers.collectives
        self._file = ""
        if membership:
            self._file = membership.journal

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Append a line of JSON for each collective in this block, except for point-to-point operations."""
        if not self._file:
            yield
            return
        with Path(self._file).open("a", encoding="utf-8", buffering=1) as file:

            def note(collective: process_groups.Collective, line: frames.Frame | None) -> None:
                kind = collective.kind
                if kind in process_groups.BETWEEN_TWO or collective.group is None:
                    return
                size_bytes = None
                if kind not in _UNEVEN_KINDS:
                    size_bytes = collective.size_bytes
                issued = Issued(
                    group=collective.group.group_name,
                    ranks=tuple(dist.get_process_group_ranks(collective.group)),
                    size_bytes=size_bytes,
                    event=frames.event_at(line, kind),
                )
                file.write(json.dumps(dataclasses.asdict(issued)) + "\n")

            with self._watch.listening(note):
                yield
