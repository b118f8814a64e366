"""A lock on the GPU for workers that compile at the same time.

Autotuning times kernels, so it needs the GPU to itself.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import torch

from compile_gate.system import locks

LockMode = Literal["none", "shared", "alone"]


class AutotuneLock:
    """A file lock that a worker holds exclusively to autotune, and shared for other GPU work.

    If `path` is None, nothing is locked. `waited_s` is the total time spent waiting for the lock.
    """

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._mode: LockMode = "none"
        self._descriptor: int | None = None
        self.waited_s = 0.0

    def _switch(self, mode: LockMode) -> None:
        """Change how the lock is held. Queued GPU work finishes before the lock is released."""
        if self._path is None or mode == self._mode:
            return
        if self._descriptor is not None:  # always release first, so that two workers cannot deadlock
            descriptor = self._descriptor
            self._descriptor = None
            self._mode = "none"
            try:
                # This raises after a device-side assert, which the code that first hit it has already handled.
                with suppress(RuntimeError):
                    if not torch.cuda.is_current_stream_capturing():
                        torch.cuda.synchronize()
            finally:
                locks.release(descriptor)
        if mode != "none":
            start = time.perf_counter()
            self._descriptor = locks.acquire(self._path, exclusive=mode == "alone")
            self.waited_s += time.perf_counter() - start
        self._mode = mode

    @contextmanager
    def taking(self, mode: LockMode) -> Iterator[None]:
        """Hold the lock in the given mode ("none", "shared" or "alone"), then return to the previous mode."""
        before = self._mode
        self._switch(mode)
        try:
            yield
        finally:
            self._switch(before)
