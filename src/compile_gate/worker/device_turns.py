"""Tells the engine how a worker uses the GPU, so that the engine knows whom to pause.

A worker that compiles leaves the GPU to others. Autotuning times kernels, so it needs the GPU to itself.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from compile_gate.schema.protocol import GpuUse
from compile_gate.system import pauses

# Tells the engine how the worker wants to use the GPU, and waits until that is allowed. Returns the seconds for which
# the worker has been paused so far.
AskEngine = Callable[[GpuUse], float]


class DeviceTurns:
    """Reports a worker's use of the GPU. Without `ask_engine` it reports nothing, and the worker is never paused."""

    def __init__(self, device: torch.device, ask_engine: AskEngine | None = None) -> None:
        self._on_gpu = device.type == "cuda"
        self._ask_engine = ask_engine
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._use: GpuUse | None = None  # None between requests, when the engine is not listening
        self._waited_s = 0.0
        if ask_engine:
            pauses.learn_from(lambda: self.waited_s)

    @property
    def _engine_listens(self) -> bool:
        """Whether the engine listens now. It never listens to a process that user code forked."""
        return self._ask_engine is not None and self._use is not None and os.getpid() == self._pid

    def _finish_kernels(self) -> None:
        """Wait for the queued kernels, so that none runs while another worker has the GPU."""
        if not self._on_gpu or self._use == "none":
            return
        # This raises after a device-side assert, which the code that first hit it has already handled.
        with suppress(RuntimeError):
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize()

    def _announce(self, use: GpuUse) -> None:
        """Tell the engine how the GPU is used from now on, and wait until it allows that."""
        with self._lock:
            if self._ask_engine and self._engine_listens:
                if use != self._use:
                    self._finish_kernels()
                self._waited_s = self._ask_engine(use)
                self._use = use

    @property
    def waited_s(self) -> float:
        """The time for which this worker has been paused so far."""
        if self._use:  # the engine's answer has the latest figure
            self._announce(self._use)
        return self._waited_s

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Mark the time in which a request is answered. The engine then assumes that the worker shares the GPU."""
        self._use = "shared"
        try:
            yield
        finally:
            with self._lock:
                if self._engine_listens:
                    self._finish_kernels()
                self._use = None

    @contextmanager
    def taking(self, use: GpuUse) -> Iterator[None]:
        """Use the GPU in this way for the length of a `with` block."""
        before = self._use
        if not self._on_gpu or not self._engine_listens or before is None or before == use:
            yield
            return
        self._announce(use)
        try:
            yield
        finally:
            self._announce(before)
