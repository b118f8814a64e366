"""Detects whether other processes or GPU throttling disturbed the timing. Nothing on the machine is changed."""

import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from compile_gate.engine.workers.device import cores
from compile_gate.engine.workers.gpu import Gpu
from compile_gate.schema.protocol import Machine

# The power cap is left out: a busy model reaches it on every run, and it is part of that model's speed.
_THROTTLES = {0x08: "a hardware slowdown", 0x20: "its temperature", 0x40: "its temperature", 0x80: "its power supply"}
_POWER_CAP = 0x04
_MIN_WINDOW_S = 0.2  # the kernel counts CPU time in ticks of 10 ms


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


class Interference:
    """Watches for disturbances during one stretch of timing, on as many `gpus` as the case's ranks use."""

    def __init__(self, machine: Machine, pids: Sequence[int], gpus: int = 1) -> None:
        self.cuda = machine.device != "cpu"
        uuids = machine.gpus[:gpus] or (machine.uuid,)
        self._gpus = [Gpu(uuid) for uuid in uuids if uuid and self.cuda]
        self._clock_events = 0
        self.resume(pids)

    def resume(self, pids: Sequence[int]) -> None:
        """Restart the watch of the CPU, with `pids` as the gate's own workers. What was seen of the GPUs is kept."""
        self._pids = pids
        self._began = time.monotonic()
        self._cpu_s = _cpu_seconds(pids)

    def wait_for_queued_kernels(self) -> None:
        """Let the GPUs finish the kernels that paused workers had already queued."""
        for gpu in self._gpus:
            gpu.wait_until_idle()

    def glance(self) -> None:
        """Record why the GPUs' clocks are lowered now, if they are."""
        for gpu in self._gpus:
            self._clock_events |= gpu.clock_events()

    def saw_power_cap(self) -> bool:
        """Whether a GPU is at its power cap now, or was at an earlier call of `glance`."""
        self.glance()
        return bool(self._clock_events & _POWER_CAP)

    def on_the_cpu(self) -> list[str]:
        """Return a message if other processes kept the CPU busy since the watch began."""
        window_s = max(time.monotonic() - self._began, _MIN_WINDOW_S)
        busy_cores = (_cpu_seconds(self._pids) - self._cpu_s) / window_s
        if busy_cores > busy_cores_allowed(self.cuda):
            return ["Other processes kept the CPU busy."]
        return []

    def on_the_device(self) -> list[str]:
        """Return a message for each disturbance of the GPUs: throttling, or use by another process."""
        found = {f"The GPU was throttled by {why}." for bit, why in _THROTTLES.items() if self._clock_events & bit}
        if any(gpu.has_busy_tenant(self._pids) for gpu in self._gpus):
            found.add("Another process was using the GPU.")
        return sorted(found)
