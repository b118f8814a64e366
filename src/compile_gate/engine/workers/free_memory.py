"""Measures how much RAM and GPU memory a run has taken."""

from contextlib import suppress
from pathlib import Path

import psutil

from compile_gate.engine.workers.gpu import Gpu
from compile_gate.schema.protocol import Machine

_CGROUP = Path("/sys/fs/cgroup")


def host_bytes() -> int:
    """Return the available RAM, or what a container's limit leaves if that is less."""
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # there is no cgroup v2, or it has no limit
        counts = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        taken = int(counts["anon"]) + int(counts["shmem"])  # the kernel frees cached files when it must
        limit = int((_CGROUP / "memory.max").read_text())
        return max(0, min(available, limit - taken))
    return available


class MemoryGauge:
    """Compares the free memory with what was free when the run began."""

    def __init__(self, machine: Machine) -> None:
        self.host_bytes_at_start = max(1, host_bytes())
        self._gpu = Gpu(machine.uuid) if machine.device != "cpu" else None
        self._gpu_bytes = machine.memory_bytes

    def host_share(self) -> float:
        """Return the share of the free RAM that was taken since the run began."""
        return 1 - host_bytes() / self.host_bytes_at_start

    def share(self) -> float:
        """Return the share that is taken of the GPU's memory or of RAM, whichever is fuller."""
        if not self._gpu:
            return self.host_share()
        return max(self.host_share(), self._gpu.used_bytes() / self._gpu_bytes)
