"""Sharing the GPU between workers that compile at once. Autotuning is timing, and gets the GPU to itself."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import torch

from compile_gate.system import locks

Turn = Literal["none", "shared", "alone"]


class AutotuneLock:
    def __init__(self, path: str | None) -> None:
        self._path = path
        self._turn: Turn = "none"
        self._descriptor: int | None = None
        self.waited_s = 0.0

    def _switch(self, turn: Turn) -> None:
        if self._path is None or turn == self._turn:
            return
        if self._descriptor is not None:  # always let go first, so that two workers cannot wait for each other
            descriptor, self._descriptor, self._turn = self._descriptor, None, "none"
            try:
                # After a device-side assert this raises too. Whoever ran into that has dealt with it.
                with suppress(RuntimeError):
                    if not torch.cuda.is_current_stream_capturing():
                        torch.cuda.synchronize()
            finally:
                locks.release(descriptor)
        if turn != "none":
            start = time.perf_counter()
            self._descriptor = locks.acquire(self._path, exclusive=turn == "alone")
            self.waited_s += time.perf_counter() - start
        self._turn = turn

    @contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        before = self._turn
        self._switch(turn)
        try:
            yield
        finally:
            self._switch(before)
