"""Runs the builds of one region inside the command's own processes, which are paused at that region."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.shared_process import SharedProcessBackend
from compile_gate.engine.cases.steps import BuildRequest, TimeStep
from compile_gate.engine.ranks.group import RankGroup
from compile_gate.engine.regions.script import ReplayedScript
from compile_gate.engine.regions.script_pair import ScriptPair
from compile_gate.engine.runner import Runner
from compile_gate.engine.timing.interference import Interference
from compile_gate.engine.timing.samples import Sample, TimedAs
from compile_gate.engine.timing.sampling import Timers, take_sample
from compile_gate.engine.workers.process import Worker, WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.variants import Precision, Variant


class RegionBackend(SharedProcessBackend):
    """The `BuildBackend` of a region.

    All builds of one revision run in the script's own processes, so only one of them is alive at a time. No memory is
    reserved here, since the command already has the device to itself.
    """

    def __init__(self, runner: Runner, case_config: CaseConfig, scripts: ScriptPair, name: str, folder: Path) -> None:
        self._runner = runner
        self._case_config = case_config
        self._scripts = scripts
        self._name = name
        self._folder = folder
        self._live: dict[ReplayedScript, list[Worker]] = {}
        self._config = runner.workspace.project.config
        self._timeout_s = case_config.spec.timeout_s or self._config.timeout / 1e6

    @property
    def waited_s(self) -> float:
        return self._scripts.change.lock.waited_s

    def has_base(self) -> bool:
        return self._scripts.base_has(self._name)

    def start(self, variant: Variant) -> BuildGroup:
        """Bring the command of the variant's revision to the region, unless it waits there already."""
        script = self._scripts.take(variant.revision)
        pause = script.run_to_any([self._name])
        if pause is None or pause.problem:
            script.needs_restart = True
            failure = protocol.WorkerFailure(kind="error", message="A further run of the command did not reach it.")
            raise WorkerError(failure, variant.label, "")
        workers = pause.workers
        self._live[script] = workers
        # A DDP or FSDP2 model cannot be cast back after the reference has cast it to a wider dtype.
        script.needs_restart = variant.precision is Precision.WIDE and len(workers) > 1
        for worker in workers:
            worker.name = variant.label
        if len(workers) == 1:
            return BuildGroup(workers, self._timeout_s)
        return RankGroup(workers, self._timeout_s, self._config.hang_timeout / 1e6, script.root)

    def request(self, build_request: BuildRequest) -> protocol.Prepare:
        backend = self._case_config.process_group
        ranks = self._case_config.spec.ranks
        membership = None
        if backend and ranks:
            membership = protocol.Membership(backend=backend, world_size=ranks)
        return protocol.Prepare(
            case_id=self._case_config.spec.id,
            variant=build_request.build.variant,
            device=self._runner.machine.device,
            folder=str(self._folder),
            recorded=build_request.recorded,
            readings=build_request.readings,
            half_precision=build_request.half_precision,
            membership=membership,
        )

    def discard_run(self) -> None:
        """Make the next build start the command afresh."""
        self._scripts.change.needs_restart = True

    def quiet(self) -> AbstractContextManager[None]:
        """Return the lock that keeps other runs of the gate off the device."""
        return self._scripts.change.lock.timing_while_paused()

    def time(self, timers: Mapping[TimedAs, Timers], step: TimeStep) -> Sample:
        """Take one timing sample. The script's other processes, such as a data loader's, count as a disturbance."""
        pids = [worker.pid for workers in self._live.values() for worker in workers]
        with self.quiet():
            watch = Interference(self._runner.machine, pids, self._case_config.spec.processes)
            return take_sample(timers, step.tolerance, watch)

    def stop(self) -> None:
        """End the live builds. Each restores the weights and other state of its script as it ends."""
        for script, workers in self._live.items():
            for worker in workers:
                with suppress(WorkerError):
                    worker.ask(protocol.EndBuild(), None, self._timeout_s)
            if any(worker.failed for worker in workers):
                script.needs_restart = True
        self._live.clear()
