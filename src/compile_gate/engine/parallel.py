"""Doing several things at once, each of which mostly waits for a worker."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def in_parallel(function: Callable[[T], U], items: Iterable[T], width: int) -> list[U]:
    """Every call has ended when this returns, or raises the first item's error. A single item runs on this thread."""
    items = list(items)
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(max(1, width)) as pool:
        futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]
