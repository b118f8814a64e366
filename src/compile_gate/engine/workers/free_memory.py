"""Measures how much RAM and GPU memory a run has taken."""

from contextlib import suppress
from pathlib import Path

import psutil

from compile_gate.engine.workers.gpu import Gpu
from compile_gate.schema.protocol import Machine

_CGROUP = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the file of the limit, that of the counts, and the counts of what the kernel cannot free.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)


def host_bytes() -> int:
    """Return the available RAM, or what a container's limit leaves if that is less."""
    available: int = psutil.virtual_memory().available
    for limit_file, counts_file, names in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # there is no such cgroup, or it has no limit
            counts = dict(line.split() for line in (_CGROUP / counts_file).read_text().splitlines())
            taken = sum(int(counts[name]) for name in names)
            limit = int((_CGROUP / limit_file).read_text())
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
