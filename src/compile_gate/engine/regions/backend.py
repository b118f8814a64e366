"""Runs the builds of one region inside the command's own processes, which are paused at that region."""

from contextlib import suppress
from pathlib import Path

from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.shared_process import SharedProcessBackend
from compile_gate.engine.cases.steps import BuildRequest
from compile_gate.engine.ranks.group import RankGroup
from compile_gate.engine.regions.replay_run import Pause
from compile_gate.engine.regions.script import ReplayedScript
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.variants import Precision, Variant


class RegionBackend(SharedProcessBackend):
    """The `BuildBackend` of a region. Its builds share their processes, so only one is alive at a time.

    The command already has the device to itself, and holds its lock.
    """

    def __init__(
        self, runner: Runner, case_config: CaseConfig, script: ReplayedScript, pause: Pause, folder: Path
    ) -> None:
        self._runner, self._case_config, self._script, self._folder = runner, case_config, script, folder
        self._region, self._workers = pause.region, pause.workers
        self._config = runner.workspace.project.config
        self._timeout_s = case_config.spec.timeout_s or self._config.timeout / 1e6

    def _start_the_script_again(self, variant: Variant) -> None:
        """Bring a fresh run of the command to the region. It is seeded, so it arrives in the same state."""
        pause = self._script.run_to_any({self._region.name: self._region})
        if pause is None or pause.problem:
            self._script.is_spoiled = True
            failure = protocol.WorkerFailure(kind="error", message="A further run of the command did not reach it.")
            raise WorkerError(failure, variant.label, "")
        self._workers = pause.workers

    def start(self, variant: Variant) -> BuildGroup:
        if self._script.is_spoiled:
            self._start_the_script_again(variant)
        # DDP and FSDP2 cannot be brought back from the reference's precision.
        self._script.is_spoiled = variant.precision is Precision.WIDE and len(self._workers) > 1
        for worker in self._workers:
            worker.name = variant.label
        if len(self._workers) == 1:
            return BuildGroup(self._workers, self._timeout_s)
        return RankGroup(self._workers, self._timeout_s, self._config.hang_timeout / 1e6, self._script.root)

    def request(self, build_request: BuildRequest) -> protocol.Prepare:
        backend, ranks = self._case_config.process_group, self._case_config.spec.ranks
        return protocol.Prepare(
            case_id=self._case_config.spec.id,
            variant=build_request.build.variant,
            device=self._runner.machine.device,
            folder=str(self._folder),
            recorded=build_request.recorded,
            readings=build_request.readings,
            half_precision=build_request.half_precision,
            membership=protocol.Membership(backend=backend, world_size=ranks) if backend and ranks else None,
        )

    def stop(self) -> None:
        """End the live build, which puts the script's state back."""
        for worker in self._workers:
            with suppress(WorkerError):
                worker.ask(protocol.EndBuild(), None, self._timeout_s)
        if any(worker.failed for worker in self._workers):
            self._script.is_spoiled = True
