"""One case's turn for work on the device, which its builds share."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from compile_gate.engine.timing.device_lock import DeviceLock


class CaseLock:
    """The work turn is taken once, however many of the case's threads need it.

    Taking it a second time could wait for another run's timing, which in turn waits for the first to be given back.
    """

    def __init__(self, turns: DeviceLock, gpus: int = 1) -> None:
        self._turns, self._gpus, self._lock = turns, gpus, threading.Lock()
        self._held, self._users = ExitStack(), 0
        self.waited_s = 0.0
        self.waiting = False

    @contextmanager
    def waiting_for(self, turn: AbstractContextManager[None]) -> Iterator[None]:
        began, self.waiting = time.monotonic(), True
        with turn:
            self.waited_s, self.waiting = self.waited_s + time.monotonic() - began, False
            yield

    def timing(self) -> AbstractContextManager[None]:
        return self.waiting_for(self._turns.timing(self._gpus))

    def begin_work(self) -> None:
        with self._lock:
            if not self._users:
                self._held.enter_context(self.waiting_for(self._turns.working(self._gpus)))
            self._users += 1

    def end_work(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.close()

    @contextmanager
    def working(self) -> Iterator[None]:
        self.begin_work()
        try:
            yield
        finally:
            self.end_work()
