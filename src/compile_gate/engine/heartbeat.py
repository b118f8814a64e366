"""Reports what a run is doing, often enough that a CI log never looks hung."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PERIOD_S = 25.0


class Heartbeat:
    """A periodic progress report, with one line for each piece of work in progress."""

    def __init__(self, period_s: float = _PERIOD_S) -> None:
        self._period_s = period_s
        self._watched: list[Callable[[], str]] = []

    @contextmanager
    def watched(self, describe: Callable[[], str]) -> Iterator[None]:
        """Include the line that `describe` returns in every report, until the block ends."""
        self._watched.append(describe)
        try:
            yield
        finally:
            self._watched.remove(describe)

    @contextmanager
    def beating(self, say: Callable[[str], None]) -> Iterator[None]:
        """Pass the report's lines to `say` once per period, from a background thread, until the block ends."""
        done = threading.Event()
        began = time.monotonic()

        def beat() -> None:
            while not done.wait(self._period_s):
                lines = [describe() for describe in list(self._watched)]
                if not lines:
                    lines = ["still working"]
                for line in lines:
                    say(f"[{time.monotonic() - began:.0f} s] {line}")

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
