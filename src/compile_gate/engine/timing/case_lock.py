"""One case's hold on the device lock, which all its builds share."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from compile_gate.engine.timing.device_lock import DeviceLock


class CaseLock:
    """Takes the device's work lock once, however many of the case's threads need it.

    Taking it a second time could deadlock: that would wait for another run's timing, which itself waits for the first
    hold to be released.
    """

    def __init__(self, turns: DeviceLock, gpus: int = 1) -> None:
        self._turns, self._gpus, self._lock = turns, gpus, threading.Lock()
        self._held, self._users = ExitStack(), 0
        self.waited_s = 0.0
        self.waiting = False

    @contextmanager
    def waiting_for(self, turn: AbstractContextManager[None]) -> Iterator[None]:
        """Hold the lock `turn`, and add the time that it took to get it to `waited_s`."""
        began, self.waiting = time.monotonic(), True
        with turn:
            self.waited_s, self.waiting = self.waited_s + time.monotonic() - began, False
            yield

    def timing(self) -> AbstractContextManager[None]:
        """Return the exclusive lock for timing."""
        return self.waiting_for(self._turns.timing(self._gpus))

    def begin_work(self) -> None:
        """Count one more user of the work lock, and take the lock if this is the first."""
        with self._lock:
            if not self._users:
                self._held.enter_context(self.waiting_for(self._turns.working(self._gpus)))
            self._users += 1

    def end_work(self) -> None:
        """Count one user less, and release the work lock if that was the last."""
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.close()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the work lock for the length of a `with` block."""
        self.begin_work()
        try:
            yield
        finally:
            self.end_work()
