"""The lock on a device: many cases may compile at once, or a single case may be timed."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil

from compile_gate.engine.workers.process import Cancelled
from compile_gate.schema.protocol import Machine
from compile_gate.system import locks
from compile_gate.text.wording import listed

_GRACE_S = 0.03  # a phase stays open this long, so that a case can begin its next step in it


def _describe(pid: int) -> str:
    """Return a description of the process that holds a lock, for a message."""
    if pid == os.getpid():
        return "another case of this run"
    try:
        process = psutil.Process(pid)
        return f"process {pid} of {process.username()} ({process.name()})"
    except (psutil.Error, ValueError):
        return "a process outside this container"


class DeviceLock:
    """One lock for each device, shared by all runs on the machine.

    Within a run, the lock is granted in phases: first to all work that can be done, then to all timing that is waiting.
    If it were granted in order of arrival, each timing would wait for a single case's builds, and the cases would
    compile one after another.
    """

    def __init__(self, machine: Machine, stop: threading.Event) -> None:
        shared = "/tmp"  # rather than TMPDIR, which may differ from job to job
        if not os.access(shared, os.W_OK):
            shared = tempfile.gettempdir()
        folder = Path(os.environ.get("COMPILE_GATE_LOCKS") or Path(shared, "compile-gate-locks")).absolute()
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        self._path = str(folder / (machine.uuid or "cpu"))
        self._gpu_paths = [str(folder / uuid) for uuid in machine.gpus]
        self.gpu_lock = f"{self._path}.autotune" if machine.uuid else None
        self._stop = stop
        self._changed = threading.Condition()
        self._one_timer = threading.Lock()
        self._phase = "work"
        self._inside = 0
        self._left_at = 0.0

    def holders(self) -> str:
        """Return a description of who holds the device's lock now."""
        names = [_describe(pid) for pid in locks.holders(self._path)]
        return listed(list(dict.fromkeys(names))) or "another case or run"

    def _check(self) -> None:
        """Raise `Cancelled` if the run was told to stop."""
        if self._stop.is_set():
            raise Cancelled

    @contextmanager
    def _during(self, phase: Literal["work", "timing"]) -> Iterator[None]:
        """Wait until the other phase has ended, and keep this phase open for the length of a `with` block."""
        with self._changed:
            while phase != self._phase and (self._inside or time.monotonic() < self._left_at + _GRACE_S):
                self._check()
                self._changed.wait(_GRACE_S)
            self._phase = phase
            self._inside += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._left_at = time.monotonic()

    @contextmanager
    def _locked(self, gpus: int, *, exclusive: bool) -> Iterator[None]:
        """Hold the file locks of the device and of the first `gpus` GPUs.

        Every run takes them in the same order, to avoid a deadlock.
        """
        with ExitStack() as stack:
            for path in sorted({self._path, *self._gpu_paths[:gpus]}):
                stack.enter_context(locks.held(path, exclusive=exclusive, while_waiting=self._check))
            yield

    @contextmanager
    def working(self, gpus: int = 1) -> Iterator[None]:
        """Hold the lock in shared mode, for work that is not timed."""
        with self._during("work"), self._locked(gpus, exclusive=False):
            yield

    @contextmanager
    def timing(self, gpus: int = 1) -> Iterator[None]:
        """Hold the lock exclusively, so that no other case or run uses the device."""
        with self._during("timing"), self._one_timer, self._locked(gpus, exclusive=True):
            yield
