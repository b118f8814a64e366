"""Admits as many cases of a run at the same time as fit in the GPU's memory, or in RAM on the CPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from compile_gate.engine.workers.process import Cancelled
from compile_gate.schema.record import Record

_POLL_S = 0.1
# These are shares of the memory. A case of unknown size starts only while half is free. It then reserves little, since
# its real use is measured.
_FREE_SHARE_TO_START = 0.5
_SHARE_OF_UNKNOWN_CASE = 1 / 32
# A full GPU only raises an error. When RAM is full, the kernel kills some process, so a case of unknown size is stopped
# before that.
_FULL_RAM_SHARE = 0.85


class Need(Record):
    """The memory that a case's builds take together.

    `size_bytes` is None if that is not known yet. `alone` asks for the whole device: for a command, an exclusive case,
    ranks on GPUs, or a retry after running out of memory.
    """

    size_bytes: int | None
    alone: bool = False


class Gauge(Protocol):
    """Measures the share of the memory that is taken. `MemoryGauge` implements this."""

    def share(self) -> float: ...
    def host_share(self) -> float: ...


class Admission:
    """Tracks the share of the device's memory that each case has reserved.

    A case never waits for more memory while it holds some, so no two cases deadlock.
    """

    def __init__(self, capacity_bytes: int, stop: threading.Event, gauge: Gauge) -> None:
        self._gauge = gauge
        self._unknown: list[str] = []  # the admitted cases of unknown size, the newest last
        self.capacity_bytes = capacity_bytes
        self._stop = stop
        self._changed = threading.Condition()
        self._shares: dict[str, float] = {}
        self._threads_alone: set[int] = set()

    def _share(self, need: Need) -> float:
        if need.alone:
            return float("inf")
        if need.size_bytes is None:
            return _FREE_SHARE_TO_START
        return need.size_bytes / self.capacity_bytes

    def _must_wait(self, case: str, share: float) -> bool:
        """Whether the other cases leave less than this share. A case that would be the only one never waits."""
        others = self.others(case)
        if not others:
            return False
        taken = sum(self._shares[name] for name in others)
        if self._unknown:
            taken = max(taken, self._gauge.share())
        return share + taken > 1

    def others(self, case: str) -> list[str]:
        """Return the other cases that are admitted now."""
        return [name for name in list(self._shares) if name != case]

    def enter(self, case: str, need: Need) -> None:
        """Wait until there is enough memory, and reserve it. This replaces any earlier reservation of the case."""
        share = self._share(need)
        with self._changed:
            while self._must_wait(case, share):
                if self._stop.is_set():
                    raise Cancelled
                self._changed.wait(_POLL_S)
            self.leave(case)
            self._shares[case] = share
            if need.size_bytes is None and not need.alone:
                self._shares[case] = _SHARE_OF_UNKNOWN_CASE
                self._unknown.append(case)

    def measured(self, case: str, size_bytes: int) -> None:
        """Reserve what a case of unknown size has turned out to take."""
        with self._changed:
            if case in self._unknown:
                self._unknown.remove(case)
                self._shares[case] = size_bytes / self.capacity_bytes
                self._changed.notify_all()

    def must_leave(self, case: str) -> bool:
        """Whether RAM is running out, and this is the newest case of unknown size."""
        return self._unknown[-1:] == [case] and self._gauge.host_share() > _FULL_RAM_SHARE

    @contextmanager
    def alone(self, case: str) -> Iterator[None]:
        """Reserve the whole device during a `with` block. A thread that has it already just goes on."""
        thread = threading.get_ident()
        if thread in self._threads_alone:
            yield
            return
        self.enter(case, Need(size_bytes=None, alone=True))
        self._threads_alone.add(thread)
        try:
            yield
        finally:
            self._threads_alone.remove(thread)
            self.leave(case)

    def leave(self, case: str) -> None:
        """Release the case's reservation."""
        with self._changed:
            self._shares.pop(case, None)
            if case in self._unknown:
                self._unknown.remove(case)
            self._changed.notify_all()
