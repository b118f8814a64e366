"""The locks of a device, which all runs on the machine share: one for its work on the cores, and one for the GPU."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from compile_gate.engine.workers.process import Cancelled
from compile_gate.errors import GateError
from compile_gate.schema.protocol import Machine
from compile_gate.system import locks
from compile_gate.text.wording import listed


def _describe(pid: int) -> str:
    """Return a description of the process that holds a lock, for a message."""
    if pid == os.getpid():
        return "another case of this run"
    try:
        process = psutil.Process(pid)
        return f"process {pid} of {process.username()} ({process.name()})"
    except (psutil.Error, ValueError):
        return "a process outside this container"


def _folder() -> Path:
    """Return the folder of the lock files, which every user may write to."""
    shared = "/tmp"  # rather than TMPDIR, which may differ from job to job
    if not os.access(shared, os.W_OK):
        shared = tempfile.gettempdir()
    folder = Path(os.environ.get("COMPILE_GATE_LOCKS") or Path(shared, "compile-gate-locks")).absolute()
    try:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
    except OSError as error:
        raise GateError(f"{folder}: cannot be created: {error.strerror}. Point COMPILE_GATE_LOCKS elsewhere.") from None
    return folder


class DeviceLock:
    """The two file locks of one device: one for the cores, and one for the GPU.

    Ordinary work holds both in shared mode. Measuring wall time needs both exclusively, and measuring kernel time
    needs only the GPU's.

    To avoid a deadlock, everyone takes the locks of GPUs before those of cores, and each kind in sorted order.
    `neighbours` are the other GPUs that this run uses. Their workers run on the same cores.
    """

    def __init__(self, machine: Machine, stop: threading.Event, neighbours: Sequence[str] = ()) -> None:
        self._folder = _folder()
        self._machine = machine
        self._neighbours = neighbours
        self._stop = stop
        self.cores_path = str(self._folder / (machine.uuid or "cpu"))
        self.gpu_path = f"{self.cores_path}.autotune" if machine.uuid else None

    def holders(self) -> str:
        """Return a description of who holds the device's locks now."""
        paths = filter(None, (self.gpu_path, self.cores_path))
        names = [_describe(pid) for path in paths for pid in locks.holders(path)]
        return listed(list(dict.fromkeys(names))) or "another case or run"

    def held(
        self, path: str, *, exclusive: bool, while_waiting: Callable[[], None] = lambda: None
    ) -> AbstractContextManager[None]:
        """Return one lock to hold. Waiting for it raises `Cancelled` once the run is told to stop."""

        def check() -> None:
            if self._stop.is_set():
                raise Cancelled
            while_waiting()

        return locks.held(path, exclusive=exclusive, while_waiting=check)

    @contextmanager
    def _all_held(self, paths: Iterable[str], *, exclusive: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for path in paths:
                stack.enter_context(self.held(path, exclusive=exclusive))
            yield

    def _cores_paths(self, gpus: int, others: Sequence[str] = ()) -> list[str]:
        """Return the locks on the cores for the device, for the machine's first `gpus` GPUs, and for `others`."""
        uuids = (*self._machine.gpus[:gpus], *others)
        return sorted({self.cores_path, *(str(self._folder / uuid) for uuid in uuids)})

    def _gpu_paths(self, gpus: int) -> list[str]:
        """Return the GPU locks of the device and of the machine's first `gpus` GPUs. A CPU has none."""
        if not self.gpu_path:
            return []
        return [f"{path}.autotune" for path in self._cores_paths(gpus)]

    def working(self, gpus: int = 1) -> AbstractContextManager[None]:
        """Return the lock for work that cannot be paused, such as a script. Timing waits until it ends."""
        return self._all_held([*self._gpu_paths(gpus), *self._cores_paths(gpus)], exclusive=False)

    def using_cores(self) -> AbstractContextManager[None]:
        """Return the lock for short work that runs no kernel, such as ending a process."""
        return self.held(self.cores_path, exclusive=False)

    def quiet_gpu(self, gpus: int = 1) -> AbstractContextManager[None]:
        """Return the lock that keeps all others off the GPU. They may go on compiling on the cores."""
        return self._all_held(self._gpu_paths(gpus), exclusive=True)

    def timing(self, gpus: int = 1) -> AbstractContextManager[None]:
        """Return the lock that keeps all others off the GPU and the cores."""
        return self._all_held([*self._gpu_paths(gpus), *self._cores_paths(gpus, self._neighbours)], exclusive=True)
