"""Whether the machine, and not the code, was at fault while calls were timed. It only reads."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from compile_gate.engine.workers.device import cores
from compile_gate.records.protocol import Machine

# The power cap is left out: a busy model reaches it on every run, and it is part of that model's speed.
_THROTTLES = {0x08: "a hardware slowdown", 0x20: "its temperature", 0x40: "its temperature", 0x80: "its power supply"}
_IDLE_PERCENT = 5
_NVML_PERIOD_S = 1.2  # its utilization looks back by up to a second
_LEAST_WINDOW_S = 0.2  # the kernel counts CPU time in ticks of 10 ms


def busy_cores_allowed(cuda: bool) -> float:
    """A CPU model uses every core, and its threads wait for the slowest. A GPU model needs one core."""
    return cores() / 2 if cuda else max(0.25, cores() / 20)


def _cpu_seconds(pids: Sequence[int]) -> float:
    """CPU time used so far on this process's cores by all but these processes, with what the hypervisor took."""
    me = psutil.Process()
    per_core = psutil.cpu_times(percpu=True)
    mine = me.cpu_affinity() if hasattr(me, "cpu_affinity") else range(len(per_core))
    used = [per_core[core] for core in mine if core < len(per_core)]
    busy = sum(each.user + each.nice + each.system + getattr(each, "steal", 0.0) for each in used)
    for pid in (me.pid, *pids):
        with suppress(psutil.Error):
            busy -= sum(psutil.Process(pid).cpu_times()[:2])
    return float(busy)


def _nvml_device(uuid: str) -> tuple[Any, Any] | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return None


class Interference:
    """Watches one stretch of timing."""

    def __init__(self, machine: Machine, pids: Sequence[int]) -> None:
        self._cuda, self._pids = bool(machine.uuid), pids
        self._gpu = _nvml_device(machine.uuid) if machine.uuid else None
        self._found: set[str] = set()
        self._began, self._cpu_s = time.monotonic(), _cpu_seconds(pids)

    def glance(self) -> None:
        if self._gpu:
            nvml, handle = self._gpu
            with suppress(nvml.NVMLError):
                reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
                self._found |= {f"The GPU was throttled by {why}." for bit, why in _THROTTLES.items() if reasons & bit}

    def _has_busy_tenant(self) -> bool:
        """In a container NVML's pids are not ours, so processes are counted; and an idle tenant does no harm."""
        if self._gpu is None:
            return False
        nvml, handle = self._gpu
        with suppress(nvml.NVMLError):
            if len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)) <= len(self._pids):
                return False
            deadline = time.monotonic() + _NVML_PERIOD_S
            while nvml.nvmlDeviceGetUtilizationRates(handle).gpu > _IDLE_PERCENT:
                if time.monotonic() > deadline:
                    return True
                time.sleep(0.05)
        return False

    def conclude(self) -> list[str]:
        window_s = max(time.monotonic() - self._began, _LEAST_WINDOW_S)
        if (_cpu_seconds(self._pids) - self._cpu_s) / window_s > busy_cores_allowed(self._cuda):
            self._found.add("Other processes kept the CPU busy.")
        if self._has_busy_tenant():
            self._found.add("Another process was using the GPU.")
        return sorted(self._found)
