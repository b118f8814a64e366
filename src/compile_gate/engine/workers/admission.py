"""Which cases of a run may have builds on the device at the same time: as many as its memory holds."""

import threading

from compile_gate.engine.workers.process import Cancelled
from compile_gate.schema.record import Record

_POLL_S = 0.1
# A case that has never been built is given this share of the memory until its size is known. It is more than half, so
# that only one is on trial at a time. That one alone may then ask for more, so no two cases wait for each other.
_UNKNOWN_SHARE = 0.6


class Need(Record):
    """What a case's builds take together. `size_bytes` is None if that is not known yet."""

    size_bytes: int | None
    alone: bool = False


class Admission:
    def __init__(self, capacity_bytes: int, stop: threading.Event) -> None:
        self.capacity_bytes, self._stop = capacity_bytes, stop
        self._changed = threading.Condition()
        self._shares: dict[str, float] = {}

    def _share(self, need: Need) -> float:
        if need.alone:
            return float("inf")
        return _UNKNOWN_SHARE if need.size_bytes is None else need.size_bytes / self.capacity_bytes

    def others(self, case: str) -> list[str]:
        return [name for name in list(self._shares) if name != case]

    def enter(self, case: str, need: Need) -> None:
        """Wait until there is room. A case that is already inside replaces its earlier need."""
        share = self._share(need)
        with self._changed:
            while (others := self.others(case)) and share + sum(self._shares[name] for name in others) > 1:
                if self._stop.is_set():
                    raise Cancelled
                self._changed.wait(_POLL_S)
            self._shares[case] = share
            self._changed.notify_all()

    def leave(self, case: str) -> None:
        with self._changed:
            self._shares.pop(case, None)
            self._changed.notify_all()
