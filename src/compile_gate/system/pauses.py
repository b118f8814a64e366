"""A clock for a worker's own measurements, which stands still while the engine has the worker paused."""

import time
from collections.abc import Callable

_sources: list[Callable[[], float]] = []


def learn_from(paused_s: Callable[[], float]) -> None:
    """Set the function that tells for how long this process has been paused so far."""
    _sources[:] = [paused_s]


def clock() -> float:
    """Return the time in seconds without the pauses. Reading it may ask the engine, so it is not for short spans."""
    paused_s = sum(source() for source in _sources)
    return time.perf_counter() - paused_s
