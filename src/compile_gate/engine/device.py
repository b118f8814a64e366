"""Choosing the device, naming the runner, and taking turns on it."""

import os
import platform
import re
import tempfile
import threading
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from compile_gate.engine.launcher import Launcher
from compile_gate.engine.process import Cancelled, WorkerError
from compile_gate.records import locks
from compile_gate.records.base import GateError
from compile_gate.records.protocol import Inspect, Machine

_INSPECT_TIMEOUT_S = 120


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def inspect(launcher: Launcher, device: str, *, toolchain: bool = False) -> Machine:
    worker = launcher.bare("inspecting the device")
    try:
        machine: Machine = worker.ask(Inspect(device=device, toolchain=toolchain), Machine, _INSPECT_TIMEOUT_S)
    except WorkerError as error:
        raise GateError(f"The device {device} cannot be inspected: {error}") from None
    finally:
        worker.close()
    if machine.environment is None:
        raise GateError(f"The device {machine.device} is not available: {' '.join(machine.problems)}")
    return machine


def runner_key(machine: Machine) -> str:
    assert machine.environment
    if machine.device == "cpu":
        return f"cpu-{platform.machine().lower()}"
    words = re.findall(r"[a-z0-9]+", machine.environment.device.lower())
    return "-".join(["cuda", *(word for word in words if word != "nvidia")])


def sign_of_a_gpu() -> str | None:
    """Why this machine should have a GPU, if anything says so."""
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        if os.environ.get(name, "") not in ("", "-1", "void", "none", "NoDevFiles"):
            return f"{name} is set"
    return next((f"{path} exists" for path in ("/dev/nvidiactl", "/proc/driver/nvidia") if Path(path).exists()), None)


class Turns:
    """One lock for each device, shared by all runs on the machine: many may compile, or one may time."""

    def __init__(self, machine: Machine, stop: threading.Event) -> None:
        shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()  # jobs may each have a TMPDIR
        folder = Path(os.environ.get("COMPILE_GATE_LOCKS") or Path(shared, "compile-gate-locks")).absolute()
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        self._path = str(folder / (machine.uuid or "cpu"))
        self.gpu_lock = f"{self._path}.autotune" if machine.uuid else None
        self._stop = stop

    def _check(self) -> None:
        if self._stop.is_set():
            raise Cancelled

    def working(self) -> AbstractContextManager[None]:
        return locks.held(self._path, exclusive=False, while_waiting=self._check)

    def timing(self) -> AbstractContextManager[None]:
        return locks.held(self._path, exclusive=True, while_waiting=self._check)
