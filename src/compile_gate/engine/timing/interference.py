"""Whether the machine, and not the code, was at fault while calls were timed. It only reads."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from compile_gate.engine.workers.device import cores
from compile_gate.schema.protocol import Machine

# The power cap is left out: a busy model reaches it on every run, and it is part of that model's speed.
_THROTTLES = {0x08: "a hardware slowdown", 0x20: "its temperature", 0x40: "its temperature", 0x80: "its power supply"}
_POWER_CAP = 0x04
_IDLE_PERCENT = 5
_LEAST_TENANT_BYTES = 2**27  # a process's context takes more than this, and the driver's own share less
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


class Gpu:
    """What NVML says of one GPU, or of one MIG instance. A query that it does not answer gives None."""

    def __init__(self, uuid: str) -> None:
        import pynvml

        self._nvml = pynvml
        self._ask("Init")
        instance = f"MIG-{uuid.removeprefix('GPU-')}"  # torch gives both kinds of id without their prefix
        self._handle = self._ask("DeviceGetHandleByUUID", uuid) or self._ask("DeviceGetHandleByUUID", instance)
        self._card = self._of(self._handle, "DeviceHandleFromMigDeviceHandle") or self._handle

    def _ask(self, query: str, *arguments: object) -> Any:
        with suppress(self._nvml.NVMLError):
            return getattr(self._nvml, f"nvml{query}")(*arguments)
        return None

    def _of(self, handle: object, what: str, *arguments: object) -> Any:
        return self._ask(f"DeviceGet{what}", handle, *arguments) if handle else None

    def clock_events(self) -> int:
        return self._of(self._card, "CurrentClocksEventReasons") or 0

    def has_busy_tenant(self, pids: Sequence[int]) -> bool:
        """In a container another tenant's process is not listed, but its memory is. An idle one does no harm."""
        listed = self._of(self._handle, "ComputeRunningProcesses") or []
        memory = self._of(self._handle, "MemoryInfo", self._nvml.nvmlMemory_v2)
        ours = [process for process in listed if process.pid in pids]
        if memory and memory.used - sum(process.usedGpuMemory or 0 for process in ours) < _LEAST_TENANT_BYTES:
            return False
        deadline = time.monotonic() + _NVML_PERIOD_S
        while (rates := self._of(self._handle, "UtilizationRates")) and rates.gpu > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.05)
        if rates or not (memory and listed):
            return False
        # A MIG instance has no utilization, so memory or a process that cannot be the gate's must do.
        unlisted_bytes = memory.used - sum(process.usedGpuMemory or 0 for process in listed)
        return unlisted_bytes >= _LEAST_TENANT_BYTES or len(listed) > (len(ours) or len(pids))


class Interference:
    """Watches one stretch of timing, on as many `gpus` as the case's ranks use."""

    def __init__(self, machine: Machine, pids: Sequence[int], gpus: int = 1) -> None:
        self.cuda, self._pids = bool(machine.uuid), pids
        uuids = machine.gpus[:gpus] or (machine.uuid,)
        self._gpus = [Gpu(uuid) for uuid in uuids if uuid]
        self._events = 0
        self._began, self._cpu_s = time.monotonic(), _cpu_seconds(pids)

    def glance(self) -> None:
        for gpu in self._gpus:
            self._events |= gpu.clock_events()

    def saw_power_cap(self) -> bool:
        """Now, or at an earlier glance."""
        self.glance()
        return bool(self._events & _POWER_CAP)

    def on_the_host(self) -> list[str]:
        window_s = max(time.monotonic() - self._began, _LEAST_WINDOW_S)
        busy = (_cpu_seconds(self._pids) - self._cpu_s) / window_s > busy_cores_allowed(self.cuda)
        return ["Other processes kept the CPU busy."] if busy else []

    def on_the_device(self) -> list[str]:
        found = {f"The GPU was throttled by {why}." for bit, why in _THROTTLES.items() if self._events & bit}
        if any(gpu.has_busy_tenant(self._pids) for gpu in self._gpus):
            found.add("Another process was using the GPU.")
        return sorted(found)
