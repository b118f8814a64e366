"""A clock that runs only while something waits."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class WaitClock:
    """Counts the time in which at least one thread waits. Waits that overlap count once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters = 0
        self._since = 0.0
        self._earlier_s = 0.0

    @property
    def is_running(self) -> bool:
        return self._waiters > 0

    @property
    def seconds(self) -> float:
        """The time waited so far, including a wait that is still going on."""
        with self._lock:
            if not self._waiters:
                return self._earlier_s
            return self._earlier_s + time.monotonic() - self._since

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count the time of a `with` block as a wait."""
        with self._lock:
            if not self._waiters:
                self._since = time.monotonic()
            self._waiters += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiters -= 1
                if not self._waiters:
                    self._earlier_s += time.monotonic() - self._since

    @contextmanager
    def waiting_for(self, lock: AbstractContextManager[None]) -> Iterator[None]:
        """Hold a lock, and count the time that it took to get it."""
        with ExitStack() as held:
            with self.running():
                held.enter_context(lock)
            yield
