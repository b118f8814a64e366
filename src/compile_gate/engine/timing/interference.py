"""Detects whether other processes or GPU throttling disturbed the timing. Nothing on the machine is changed."""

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
_LEAST_TENANT_BYTES = 2**27  # a CUDA context takes more memory than this, and the driver itself less
_NVML_PERIOD_S = 1.2  # NVML's utilization covers up to the last second
_LEAST_WINDOW_S = 0.2  # the kernel counts CPU time in ticks of 10 ms


def busy_cores_allowed(cuda: bool) -> float:
    """Return how many cores other processes may keep busy before the timing counts as disturbed.

    A CPU model uses every core, and its threads wait for the slowest. A GPU model needs only one core.
    """
    if cuda:
        return cores() / 2
    return max(0.25, cores() / 20)


def _cpu_seconds(pids: Sequence[int]) -> float:
    """Return the CPU time that other processes have used so far on the gate's cores.

    The gate's own process and `pids` are left out. Time stolen by the hypervisor is included.
    """
    gate = psutil.Process()
    per_core = psutil.cpu_times(percpu=True)
    gate_cores: Sequence[int] = range(len(per_core))
    if hasattr(gate, "cpu_affinity"):
        gate_cores = gate.cpu_affinity()
    used = [per_core[core] for core in gate_cores if core < len(per_core)]
    busy = sum(times.user + times.nice + times.system + getattr(times, "steal", 0.0) for times in used)
    for pid in (gate.pid, *pids):
        with suppress(psutil.Error):
            busy -= sum(psutil.Process(pid).cpu_times()[:2])
    return float(busy)


class Gpu:
    """Queries NVML about one GPU or one MIG instance."""

    def __init__(self, uuid: str) -> None:
        import pynvml

        self._nvml = pynvml
        self._ask("Init")
        instance = f"MIG-{uuid.removeprefix('GPU-')}"  # torch gives both kinds of id without their prefix
        self._handle = self._ask("DeviceGetHandleByUUID", uuid)
        if not self._handle:
            self._handle = self._ask("DeviceGetHandleByUUID", instance)
        self._card = self._of(self._handle, "DeviceHandleFromMigDeviceHandle")
        if not self._card:  # it is a whole GPU, and no MIG instance
            self._card = self._handle

    def _ask(self, query: str, *arguments: object) -> Any:
        """Call the NVML function `nvml<query>`, and return its result, or None if it fails."""
        with suppress(self._nvml.NVMLError):
            return getattr(self._nvml, f"nvml{query}")(*arguments)
        return None

    def _of(self, handle: object, what: str, *arguments: object) -> Any:
        """Return the result of `nvmlDeviceGet<what>` for a handle, or None if there is no handle or no answer."""
        if not handle:
            return None
        return self._ask(f"DeviceGet{what}", handle, *arguments)

    def clock_events(self) -> int:
        """Return NVML's bit mask of the reasons why the GPU's clocks are lowered now."""
        return self._of(self._card, "CurrentClocksEventReasons") or 0

    def has_busy_tenant(self, pids: Sequence[int]) -> bool:
        """Whether a process other than `pids` is running work on the GPU. An idle one does no harm.

        Inside a container, NVML does not list another tenant's processes, but it does count their memory.
        """
        listed = self._of(self._handle, "ComputeRunningProcesses") or []
        memory = self._of(self._handle, "MemoryInfo", self._nvml.nvmlMemory_v2)
        own_processes = [process for process in listed if process.pid in pids]
        own_bytes = sum(process.usedGpuMemory or 0 for process in own_processes)
        if memory and memory.used - own_bytes < _LEAST_TENANT_BYTES:
            return False
        deadline = time.monotonic() + _NVML_PERIOD_S
        rates = self._of(self._handle, "UtilizationRates")
        while rates and rates.gpu > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.05)
            rates = self._of(self._handle, "UtilizationRates")
        if rates or not (memory and listed):
            return False
        # A MIG instance reports no utilization, so look for memory or a process that cannot be the gate's.
        unlisted_bytes = memory.used - sum(process.usedGpuMemory or 0 for process in listed)
        expected_processes = len(own_processes) or len(pids)
        return unlisted_bytes >= _LEAST_TENANT_BYTES or len(listed) > expected_processes


class Interference:
    """Watches for disturbances during one stretch of timing, on as many `gpus` as the case's ranks use."""

    def __init__(self, machine: Machine, pids: Sequence[int], gpus: int = 1) -> None:
        self.cuda = bool(machine.uuid)
        self._pids = pids
        uuids = machine.gpus[:gpus] or (machine.uuid,)
        self._gpus = [Gpu(uuid) for uuid in uuids if uuid]
        self._events = 0
        self._began = time.monotonic()
        self._cpu_s = _cpu_seconds(pids)

    def glance(self) -> None:
        """Record why the GPUs' clocks are lowered now, if they are."""
        for gpu in self._gpus:
            self._events |= gpu.clock_events()

    def saw_power_cap(self) -> bool:
        """Whether a GPU is at its power cap now, or was at an earlier call of `glance`."""
        self.glance()
        return bool(self._events & _POWER_CAP)

    def on_the_cpu(self) -> list[str]:
        """Return a message if other processes kept the CPU busy since the watch began."""
        window_s = max(time.monotonic() - self._began, _LEAST_WINDOW_S)
        busy_cores = (_cpu_seconds(self._pids) - self._cpu_s) / window_s
        if busy_cores > busy_cores_allowed(self.cuda):
            return ["Other processes kept the CPU busy."]
        return []

    def on_the_device(self) -> list[str]:
        """Return a message for each disturbance of the GPUs: throttling, or use by another process."""
        found = {f"The GPU was throttled by {why}." for bit, why in _THROTTLES.items() if self._events & bit}
        if any(gpu.has_busy_tenant(self._pids) for gpu in self._gpus):
            found.add("Another process was using the GPU.")
        return sorted(found)
