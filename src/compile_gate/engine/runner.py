"""The machine on which the cases of a run are measured, and how they share it."""

import dataclasses
from dataclasses import dataclass

from compile_gate.engine.cases.case_config import Capacity, CaseConfig
from compile_gate.engine.timing.device_lock import DeviceLock
from compile_gate.engine.workers import device
from compile_gate.engine.workers.admission import Admission
from compile_gate.engine.workers.free_memory import MemoryGauge
from compile_gate.engine.workspace import Workspace
from compile_gate.schema.measurement import BaselineData, Environment
from compile_gate.schema.protocol import Machine
from compile_gate.schema.versions import VERSION

# The rest of the memory is left for comparing values, and for builds that take more than expected.
_USABLE_MEMORY_FRACTION = 0.9
_HOST_BYTES_PER_BUILD = 3 * 2**29  # a worker on a GPU takes about 1 GB beside what it shares with its server


@dataclass(frozen=True)
class Runner:
    """The machine of a run, with the device lock and the memory budget (`admission`) that cases share."""

    workspace: Workspace
    machine: Machine
    key: str  # the name of this runner's folder of baselines
    device_lock: DeviceLock
    admission: Admission
    parallel: int  # how many cases run at once, on all devices
    host_bytes: int  # the host's memory that was free when the run began
    only_gpu: str = ""  # under `--device all`, the uuid of the one GPU that this runner's workers see

    @classmethod
    def of(cls, workspace: Workspace, machine: Machine, cases: int) -> "Runner":
        """Create the runner for a run of `cases` cases on this machine."""
        key = workspace.options.runner or device.runner_key(machine)
        gauge = MemoryGauge(machine)
        memory_bytes = machine.memory_bytes or gauge.host_bytes_at_start
        admission = Admission(int(_USABLE_MEMORY_FRACTION * memory_bytes), workspace.stop, gauge)
        parallel = max(1, min(workspace.jobs, cases))
        device_lock = DeviceLock(machine, workspace.stop)
        return cls(workspace, machine, key, device_lock, admission, parallel, gauge.host_bytes_at_start)

    def on_each_gpu(self) -> list["Runner"]:
        """Return a runner for each GPU of the machine's model, with locks and a memory budget of its own."""
        runners = []
        for uuid in self.machine.same_model:
            machine = dataclasses.replace(self.machine, uuid=uuid, gpus=(uuid,))
            device_lock = DeviceLock(machine, self.workspace.stop, self.machine.same_model)
            runner = Runner.of(self.workspace, machine, self.parallel)
            runners.append(dataclasses.replace(runner, device_lock=device_lock, only_gpu=uuid))
        return runners

    @property
    def environment(self) -> Environment:
        assert self.machine.environment
        return self.machine.environment

    @property
    def capacity(self) -> Capacity:
        """Return one case's share of the machine.

        To time several samples in one go, a case may have a build for each core, and half of the device's memory. The
        cases that run at once divide the host's memory among them.
        """
        memory_bytes = self.admission.capacity_bytes
        builds = max(device.cores(), 2 * device.cores() // self.parallel)
        builds = min(builds, self.host_bytes // _HOST_BYTES_PER_BUILD // self.parallel)
        return Capacity(builds=builds, share_bytes=memory_bytes // 2, device_bytes=memory_bytes)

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

    def aligned_agreed_in(self, case_config: CaseConfig) -> tuple[str, ...]:
        """Return the digests of the builds whose aligned build last agreed with eager here.

        `--cold` knows of none. Nor does `refresh`, since a baseline stores that build's distance from eager.
        """
        if self.workspace.options.cold or case_config.refreshing:
            return ()
        return tuple(self.workspace.cache.read("aligned", *self._aligned_key(case_config)).splitlines())

    def note_aligned_agreed(self, case_config: CaseConfig, digests: tuple[str, ...]) -> None:
        """Remember the builds whose aligned build agreed with eager, so that later runs need not compile it."""
        self.workspace.cache.write("\n".join(digests), "aligned", *self._aligned_key(case_config))

    def _aligned_key(self, case_config: CaseConfig) -> tuple[object, ...]:
        """Return what decides how the aligned build is compiled, and what of it is compared."""
        spec = case_config.spec
        compared = sorted(case_config.recorded), case_config.tolerances
        return VERSION, self.environment.software(), spec, compared, *self._note_key(spec.id)

    def _note_key(self, case_id: str) -> tuple[object, ...]:
        return self.workspace.project.root, self.key, case_id, self.workspace.options.params
