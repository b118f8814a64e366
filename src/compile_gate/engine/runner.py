"""The machine on which the cases of a run are measured, and how they share it."""

from dataclasses import dataclass

import psutil

from compile_gate.engine.cases.case_config import Capacity
from compile_gate.engine.timing.device_lock import DeviceLock
from compile_gate.engine.workers import device
from compile_gate.engine.workers.admission import Admission
from compile_gate.engine.workspace import Workspace
from compile_gate.schema.measurement import BaselineData, Environment
from compile_gate.schema.protocol import Machine

# The rest of the memory is left for comparing values, and for builds that take more than expected.
_USABLE_MEMORY_FRACTION = 0.9


@dataclass(frozen=True)
class Runner:
    """The machine of a run, with the device lock and the memory budget (`admission`) that cases share."""

    workspace: Workspace
    machine: Machine
    key: str  # the name of this runner's folder of baselines
    device_lock: DeviceLock
    admission: Admission
    parallel: int  # how many cases run at once

    @classmethod
    def of(cls, workspace: Workspace, machine: Machine, cases: int) -> "Runner":
        """Create the runner for a run of `cases` cases on this machine."""
        key = workspace.options.runner or device.runner_key(machine)
        memory_bytes = machine.memory_bytes or psutil.virtual_memory().available
        admission = Admission(int(_USABLE_MEMORY_FRACTION * memory_bytes), workspace.stop)
        parallel = max(1, min(workspace.jobs, cases))
        return cls(workspace, machine, key, DeviceLock(machine, workspace.stop), admission, parallel)

    @property
    def environment(self) -> Environment:
        assert self.machine.environment
        return self.machine.environment

    @property
    def capacity(self) -> Capacity:
        """Return one case's share of the machine.

        The cases that run at once divide two builds per core, and half of the device's usable memory, among them.
        """
        memory_bytes = self.admission.capacity_bytes
        builds = 2 * device.cores() // self.parallel
        return Capacity(builds=builds, share_bytes=memory_bytes // 2 // self.parallel, device_bytes=memory_bytes)

    def expected_footprint(self, case_id: str, baseline: BaselineData | None) -> int | None:
        """Return the bytes that one build of the case took here last time, or else an estimate from its baseline."""
        noted = self.workspace.cache.read("footprints", *self._note_key(case_id))
        if noted.isdigit():
            return int(noted)
        if not baseline or not baseline.memory:
            return None
        # A baseline describes the compiled build. Eager keeps more tensors alive, and the process needs memory too.
        return baseline.memory.peak_bytes * 3 // 2 + 2**30

    def note_footprint(self, case_id: str, size_bytes: int) -> None:
        """Remember how much memory one build of the case took, for later runs."""
        self.workspace.cache.write(str(size_bytes), "footprints", *self._note_key(case_id))

    def _note_key(self, case_id: str) -> tuple[object, ...]:
        return self.workspace.project.root, self.key, case_id, self.workspace.options.params
