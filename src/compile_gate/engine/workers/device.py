"""Inspects the device, and names the runner after it."""

import os
import platform
import re
from pathlib import Path

from compile_gate.engine.workers.launcher import Launcher
from compile_gate.engine.workers.process import WorkerError
from compile_gate.errors import GateError
from compile_gate.schema.protocol import Inspect, Machine

_INSPECT_TIMEOUT_S = 120


def cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def inspect(launcher: Launcher, device: str, *, toolchain: bool = False) -> Machine:
    """Return a fresh worker's description of the machine, or raise `GateError` if the device is not available."""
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
    """Return the runner's name, such as `cpu-x86_64`, or `cuda-` followed by the GPU's model."""
    assert machine.environment
    if machine.device == "cpu":
        return f"cpu-{platform.machine().lower()}"
    words = re.findall(r"[a-z0-9]+", machine.environment.device.lower())
    return "-".join(["cuda", *(word for word in words if word != "nvidia")])


def sign_of_a_gpu() -> str | None:
    """Return the reason to expect a GPU on this machine, or None if there is none."""
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        if os.environ.get(name, "") not in ("", "-1", "void", "none", "NoDevFiles"):
            return f"{name} is set"
    for path in ("/dev/nvidiactl", "/proc/driver/nvidia"):
        if Path(path).exists():
            return f"{path} exists"
    return None
