"""Which cases of a run may have builds on the device at the same time."""

import threading

from compile_gate.engine.workers.process import Cancelled

_POLL_S = 0.1


class Admission:
    """Any number of cases share the device, or one has it alone."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop, self._changed = stop, threading.Condition()
        self._inside: dict[object, bool] = {}  # each admitted case, and whether it is alone

    def enter(self, case: object, alone: bool) -> None:
        with self._changed:
            while self._inside and (alone or any(self._inside.values())):
                if self._stop.is_set():
                    raise Cancelled
                self._changed.wait(_POLL_S)
            self._inside[case] = alone

    def leave(self, case: object) -> None:
        with self._changed:
            self._inside.pop(case, None)
            self._changed.notify_all()
