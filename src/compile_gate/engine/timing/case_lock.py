"""One case's hold on the device lock, which all its builds share."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from compile_gate.engine.timing.device_lock import DeviceLock
from compile_gate.engine.timing.wait_clock import WaitClock


class CaseLock:
    """Takes the device's work lock once, however many of the case's threads need it.

    The work lock is `DeviceLock.working`, the shared hold that keeps others from timing.

    Taking it a second time could deadlock: that would wait for another run's timing, which itself waits for the first
    hold to be released.
    """

    def __init__(self, device_lock: DeviceLock, gpus: int = 1) -> None:
        self._device_lock = device_lock
        self._gpus = gpus
        self._lock = threading.Lock()
        self._held = ExitStack()
        self._users = 0
        self.waits = WaitClock()

    @property
    def waited_s(self) -> float:
        return self.waits.seconds

    def timing(self) -> AbstractContextManager[None]:
        """Return the exclusive lock on the GPU and the cores."""
        return self.waits.waiting_for(self._device_lock.timing(self._gpus))

    def quiet_gpu(self) -> AbstractContextManager[None]:
        """Return the exclusive lock on the GPU."""
        return self.waits.waiting_for(self._device_lock.quiet_gpu(self._gpus))

    @contextmanager
    def timing_while_paused(self) -> Iterator[None]:
        """Trade the work lock for the exclusive one, while all of the case's processes wait for requests."""
        with self._lock:
            self._held.close()
            try:
                with self.timing():
                    yield
            finally:
                if self._users:
                    self._take_work_lock()

    def _take_work_lock(self) -> None:
        work_lock = self._device_lock.working(self._gpus)
        self._held.enter_context(self.waits.waiting_for(work_lock))

    def begin_work(self) -> None:
        """Count one more user of the work lock, and take the lock if this is the first."""
        with self._lock:
            if not self._users:
                self._take_work_lock()
            self._users += 1

    def end_work(self) -> None:
        """Count one user less, and release the work lock if that was the last."""
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.close()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the work lock for the length of a `with` block."""
        self.begin_work()
        try:
            yield
        finally:
            self.end_work()
