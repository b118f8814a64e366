"""Runs several calls at once in threads, for work that mostly waits for a worker process."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def in_parallel(function: Callable[[T], U], items: Iterable[T], width: int) -> list[U]:
    """Call `function` on each item in up to `width` threads, and return the results in order.

    Every call has ended before this returns or raises. If several fail, the error of the earliest item is raised. A
    single item runs on the calling thread.
    """
    items = list(items)
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(max(1, width)) as pool:
        futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]
