"""Opens a run for the commands that measure cases several times and need no baseline: `fix` and `explain --tune`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from compile_gate.config.project import Project
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.discovery import Catalogue, discover
from compile_gate.engine.options import Options
from compile_gate.engine.run import Progress, suites_of
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers import device
from compile_gate.engine.workspace import open_workspace
from compile_gate.schema.cases import CaseSpec


@dataclass(frozen=True)
class MeasuringSession:
    """The machine and the selected cases. They are measured one at a time."""

    runner: Runner
    catalogue: Catalogue
    progress: Progress

    @property
    def cases(self) -> list[CaseSpec]:
        return [self.catalogue.cases[case_id] for case_id in self.catalogue.selected]

    def case_config(self, spec: CaseSpec, checks: frozenset[str]) -> CaseConfig:
        """Return the settings that run these checks on a case or a region, under the project's rules."""
        runner = self.runner
        ids = list(dict.fromkeys([*self.catalogue.cases, spec.id]))
        rules = runner.workspace.project.config.rules_for(ids, runner.key)[spec.id]
        return CaseConfig(
            spec=spec,
            runner=runner.key,
            environment=runner.environment,
            rules=rules,
            checks=rules.active(checks - {"baseline"}),
            plugins=runner.workspace.plugins,
            refreshing=True,  # no baseline is expected
            capacity=runner.capacity,
            gpus=len(runner.machine.gpus),
            footprint_bytes=runner.expected_footprint(spec.id, None),
        )

    @contextmanager
    def stopping_after(self, seconds: float) -> Iterator[threading.Event]:
        """Cancel the run's work once these seconds have passed. The event tells that from a stop by a signal."""
        ran_out = threading.Event()

        def stop() -> None:
            ran_out.set()
            self.runner.workspace.stop.set()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), stop)
        timer.start()
        try:
            yield ran_out
        finally:
            timer.cancel()


@contextmanager
def open_session(project: Project, options: Options, progress: Progress) -> Iterator[MeasuringSession]:
    """Import the suites and inspect the device. Afterwards, stop all workers."""
    suites = suites_of(project, options)
    with open_workspace(project, options) as workspace, workspace.heartbeat.beating(progress.still_working):
        with workspace.heartbeat.watched(lambda: "importing torch and the suites"):
            machine = device.inspect(workspace.launcher, options.device)
            catalogue = discover(workspace, suites)
        yield MeasuringSession(Runner.of(workspace, machine, cases=1), catalogue, progress)
