"""Saying what a run is doing, often enough that a CI log never looks hung."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PERIOD_S = 25.0


class Heartbeat:
    """While `beating`, it says a line for each piece of work that is being `watched`."""

    def __init__(self, period_s: float = _PERIOD_S) -> None:
        self._period_s = period_s
        self._watched: list[Callable[[], str]] = []

    @contextmanager
    def watched(self, describe: Callable[[], str]) -> Iterator[None]:
        self._watched.append(describe)
        try:
            yield
        finally:
            self._watched.remove(describe)

    @contextmanager
    def beating(self, say: Callable[[str], None]) -> Iterator[None]:
        done, began = threading.Event(), time.monotonic()

        def beat() -> None:
            while not done.wait(self._period_s):
                for line in [describe() for describe in list(self._watched)] or ["still working"]:
                    say(f"[{time.monotonic() - began:.0f} s] {line}")

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
