"""Holds the device's locks for a worker, and pauses the worker while someone else needs the device alone."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from compile_gate.engine.timing.device_lock import DeviceLock
from compile_gate.engine.timing.wait_clock import WaitClock
from compile_gate.schema.protocol import GpuUse
from compile_gate.system import locks
from compile_gate.system.platforms import signal_worker

# An autotuner wants the GPU alone for each of its hundreds of benchmarks, which take about 25 ms. Pausing the others
# takes as long again, so it keeps the GPU for a whole turn, as long as its benchmarks follow one another closely.
_TURN_S = 0.5
_BETWEEN_BENCHMARKS_S = 0.02
# A paused worker then gets a turn too, of this share of its pause and at most `_TURN_S`. A pause includes the turns of
# other workers, so with a share of 1, long turns would keep each other long.
_SHARE_OF_PAUSE = 0.5


class WorkerLock:
    """Holds the device's locks while one worker answers a request.

    Whoever needs the device alone does not have to wait for that request to end: the worker is paused with SIGSTOP,
    together with the compilers that it started. Unlike a signal that Python handles, that adds no call and no sync to
    what the probes count. `watch` is called at every poll while the worker works.
    """

    def __init__(self, device_lock: DeviceLock, pid: int, case_waits: WaitClock, watch: Callable[[], None]) -> None:
        self._device_lock = device_lock
        self._pid = pid
        self._case_waits = case_waits
        self._watch = watch
        self._waits = WaitClock()
        self._use: GpuUse | None = None
        self._held_for: GpuUse | None = None  # between an autotuner's benchmarks, this stays "alone"
        self._gpu = ExitStack()
        self._cores = ExitStack()
        self._pause = ExitStack()
        self._is_paused = False
        self._turn_ends = 0.0
        self._switched_at = 0.0

    @property
    def waited_s(self) -> float:
        """The time for which the worker has been paused."""
        return self._waits.seconds

    @contextmanager
    def _paused(self) -> Iterator[None]:
        with self._waits.running(), self._case_waits.running():
            self._is_paused = True
            signal_worker(self._pid, signal.SIGSTOP)
            try:
                yield
            finally:
                signal_worker(self._pid, signal.SIGCONT)
                self._is_paused = False

    def _begin_pause(self) -> None:
        if not self._is_paused:
            self._pause.enter_context(self._paused())

    def _release(self) -> None:
        self._cores.close()
        self._gpu.close()

    def _take_again(self, *, gpu_too: bool) -> None:
        """Release the locks and take them again. The worker is paused for as long as that has to wait."""
        lock = self._device_lock
        waited_before_s = self.waited_s
        with self._pause:
            self._cores.close()
            if gpu_too:
                self._gpu.close()
                self._held_for = self._use
                if lock.gpu_path and self._use != "none":
                    alone = self._use == "alone"
                    self._gpu.enter_context(lock.held(lock.gpu_path, exclusive=alone, while_waiting=self._begin_pause))
            self._cores.enter_context(lock.held(lock.cores_path, exclusive=False, while_waiting=self._begin_pause))
        if gpu_too:
            paused_s = self.waited_s - waited_before_s
            turn_s = _TURN_S if self._use == "alone" else min(_SHARE_OF_PAUSE * paused_s, _TURN_S)
            self._turn_ends = time.monotonic() + turn_s

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the locks for the length of one request."""
        try:
            self._use = "shared"
            self._take_again(gpu_too=True)
            yield
        finally:
            self._use = None
            self._release()

    def switch(self, use: GpuUse) -> None:
        """Change how the worker uses the GPU, and wait until that is allowed.

        This does nothing outside `working`. The worker is then being timed, so its case already has the device alone.
        """
        if self._use in (None, use):
            return
        self._use = use
        self._switched_at = time.monotonic()
        if self._held_for != "alone" or self._switched_at >= self._turn_ends:
            self._take_again(gpu_too=True)

    def give_way(self) -> None:
        """If someone waits to have the GPU or the cores alone, pause the worker until they are done."""
        if self._use is None:
            return
        self._watch()
        if self._held_for != self._use and time.monotonic() >= self._switched_at + _BETWEEN_BENCHMARKS_S:
            self._take_again(gpu_too=True)
        lock = self._device_lock
        could_leave_gpu = self._held_for == "shared" and time.monotonic() >= self._turn_ends
        gpu_is_wanted = could_leave_gpu and lock.gpu_path is not None and locks.is_wanted(lock.gpu_path)
        if gpu_is_wanted or locks.is_wanted(lock.cores_path):
            self._begin_pause()
            self._take_again(gpu_too=gpu_is_wanted)
