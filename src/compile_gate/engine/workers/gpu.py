"""Asks NVML about a GPU's memory, its clocks and who else uses it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_IDLE_PERCENT = 5
_MIN_TENANT_BYTES = 2**27  # a CUDA context takes more memory than this, and the driver itself less
_NVML_PERIOD_S = 1.2  # NVML's utilization covers up to the last second


class Gpu:
    """Queries NVML about one GPU or one MIG instance."""

    def __init__(self, uuid: str) -> None:
        import pynvml

        self._nvml = pynvml
        self._call("Init")
        instance = f"MIG-{uuid.removeprefix('GPU-')}"  # torch gives both kinds of id without their prefix
        self._handle = self._call("DeviceGetHandleByUUID", uuid)
        if not self._handle:
            self._handle = self._call("DeviceGetHandleByUUID", instance)
        self._card = self._get(self._handle, "DeviceHandleFromMigDeviceHandle")
        if not self._card:  # it is a whole GPU, and no MIG instance
            self._card = self._handle

    def _call(self, query: str, *arguments: object) -> Any:
        """Call the NVML function `nvml<query>`, and return its result, or None if it fails."""
        with suppress(self._nvml.NVMLError):
            return getattr(self._nvml, f"nvml{query}")(*arguments)
        return None

    def _get(self, handle: object, what: str, *arguments: object) -> Any:
        """Return the result of `nvmlDeviceGet<what>` for a handle, or None if there is no handle or no answer."""
        if not handle:
            return None
        return self._call(f"DeviceGet{what}", handle, *arguments)

    def _memory(self) -> Any:
        return self._get(self._handle, "MemoryInfo", self._nvml.nvmlMemory_v2)

    def clock_events(self) -> int:
        """Return NVML's bit mask of the reasons why the GPU's clocks are lowered now."""
        return self._get(self._card, "CurrentClocksEventReasons") or 0

    def used_bytes(self) -> int:
        """Return the memory that all processes have on the GPU, or 0 if NVML does not say."""
        memory = self._memory()
        return int(memory.used) if memory else 0

    def wait_until_idle(self) -> bool | None:
        """Wait about a second for the GPU to be idle. Return whether it is, or None if NVML does not say."""
        deadline = time.monotonic() + _NVML_PERIOD_S
        while True:
            rates = self._get(self._handle, "UtilizationRates")
            if not rates:
                return None
            if rates.gpu <= _IDLE_PERCENT:
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)

    def has_busy_tenant(self, pids: Sequence[int]) -> bool:
        """Whether a process other than `pids` is running work on the GPU. An idle one does no harm.

        Inside a container, NVML does not list another tenant's processes, but it does count their memory.
        """
        listed = self._get(self._handle, "ComputeRunningProcesses") or []
        memory = self._memory()
        own_processes = [process for process in listed if process.pid in pids]
        own_bytes = sum(process.usedGpuMemory or 0 for process in own_processes)
        if memory and memory.used - own_bytes < _MIN_TENANT_BYTES:
            return False
        is_idle = self.wait_until_idle()
        if is_idle is not None:
            return not is_idle
        if not (memory and listed):
            return False
        # A MIG instance reports no utilization, so look for memory or a process that cannot be the gate's.
        unlisted_bytes = memory.used - sum(process.usedGpuMemory or 0 for process in listed)
        expected_processes = len(own_processes) or len(pids)
        return unlisted_bytes >= _MIN_TENANT_BYTES or len(listed) > expected_processes
