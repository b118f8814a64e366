"""Runs a command once, as one variant, and collects its output and its reports."""

import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.commands import failures, warm_start
from compile_gate.engine.commands.printed import Printed
from compile_gate.engine.runner import Runner
from compile_gate.engine.timing.case_lock import CaseLock
from compile_gate.engine.workers.process import Worker, WorkerError
from compile_gate.schema import run_counts
from compile_gate.schema.cases import CommandSpec
from compile_gate.schema.commands import (
    READY_MARKER,
    CommandEnded,
    ProcessReport,
    ReplayRequest,
    RunCommand,
    ServerRequest,
)
from compile_gate.schema.files import adapter
from compile_gate.schema.measurement import Missing
from compile_gate.schema.protocol import WorkerFailure
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import COMPILED, EAGER, Variant
from compile_gate.system import isolation
from compile_gate.text.masking import masked

_SERVER_SHUTDOWN_S = 30.0  # longer than the launcher waits for a server to shut down
_WAITING = "waiting for the device, which it takes alone"


@dataclass(frozen=True)
class CommandRun:
    """What one successful run of a command reported and printed."""

    command: CommandSpec
    reports: list[ProcessReport]
    printed: Printed
    ended: CommandEnded
    missing: tuple[Missing, ...] = ()  # the checks of the hooks that failed in any of its processes

    @property
    def packages(self) -> dict[str, str]:
        """The version of each package that the command's processes imported.

        The versions are sorted, so that if processes disagree, the one kept does not depend on their process ids.
        """
        return dict(sorted(package for report in self.reports for package in report.packages.items()))

    @property
    def ranks(self) -> list[int]:
        """The ranks that printed or reported, or only rank 0 if none did."""
        ranks = set(self.printed.ranks)
        ranks.update(report.rank for report in self.reports)
        if not ranks:
            return [0]
        return sorted(ranks)


class Runs:
    """Starts the runs of one case's command.

    `logs` keeps the end of what each variant printed, and `seconds` how long it took. Two instances whose runs are
    alive at once must be given the same `lock`.
    """

    def __init__(self, runner: Runner, case_config: CaseConfig, folder: Path, lock: CaseLock | None = None) -> None:
        self._runner = runner
        self._workspace = runner.workspace
        self._case_config = case_config
        self._folder = folder
        self._doing = _WAITING
        self.timeout_s = case_config.spec.timeout_s or self._workspace.project.config.timeout / 1e6
        self._calls = self._workspace.options.calls or case_config.calls
        self._ready_marker: Path | None = None  # while a server runs
        self._failed_tests: set[str] = set()  # in the compiled run
        self.lock = lock or CaseLock(runner.device_lock, len(runner.machine.gpus))
        self.logs: dict[str, str] = {}
        self.seconds: dict[str, float] = {}

    def is_waiting(self) -> bool:
        return self._doing == _WAITING

    def activity(self) -> str:
        """Return what the case is doing now, for the progress message."""
        marker = self._ready_marker
        if marker and not marker.exists() and not self.is_waiting():
            return f"{self._case_config.spec.id}: {self._doing}, and has not printed its `ready` line yet"
        return f"{self._case_config.spec.id}: {self._doing}"

    def _request(self, command: CommandSpec, tree: Tree, variant: Variant) -> RunCommand:
        machine = self._runner.machine
        cold = self._workspace.options.cold
        cache = self._workspace.cache.compiled
        if cold:
            cache = self._folder / f"cache-{variant.revision.name}"
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        if machine.device not in ("cpu", "cuda:0"):
            variables["CUDA_VISIBLE_DEVICES"] = machine.uuid
        server = None
        if command.ready:
            server = ServerRequest(ready=command.ready, client=command.client, timeout_s=self.timeout_s)
        return RunCommand(
            run=command.run,
            tree=tree,
            variant=variant,
            folder=tempfile.mkdtemp(dir=self._folder),
            device=machine.device.partition(":")[0],
            variables=variables,
            seeded=bool(command.values),
            cold=cold,
            explaining=self._case_config.explaining,
            calls=self._calls,
            server=server,
        )

    def replay_request(self, command: CommandSpec, tree: Tree, replay: ReplayRequest) -> RunCommand:
        """Return the request for a run that pauses at regions.

        That run is killed halfway, and could leave half-written files. So where Linux allows it, an overlay sends what
        it writes to the project to a temporary folder.
        """
        workspace = self._workspace
        overlay = isolation.Isolation(
            protected=[str(Path(tree.root).resolve())],
            writable=[str(workspace.scratch.resolve()), str(workspace.cache.folder.resolve())],
            changes=str(Path(tempfile.mkdtemp(dir=self._folder)).resolve()),
            python_prefix=str(Path(sys.prefix).resolve()),
            use_mounts=True,
        )
        if not tree.isolation and isolation.best_method(overlay) == "overlay":
            tree = dataclasses.replace(tree, isolation=overlay.save())
        request = self._request(command, tree, COMPILED)
        server = None
        if request.server:
            server = dataclasses.replace(request.server, timeout_s=None)  # it may stay paused for a long time
        return dataclasses.replace(request, seeded=True, replay=replay, server=server)

    @contextmanager
    def launcher(self, label: str) -> Iterator[Worker]:
        """Start a fresh worker for one run of the command, with the device to itself, and close it afterwards.

        Commands run one at a time, because two may want the same port, the same files or all of a GPU.
        """
        with self._runner.admission.alone(self._case_config.spec.id), self.lock.working():
            worker = self._workspace.launcher.bare(label)
            began = time.monotonic()
            self._doing = f"{label}, running"
            try:
                yield worker
            finally:
                worker.close()
                self._doing = _WAITING
                took_s = time.monotonic() - began
                self.seconds[label] = round(self.seconds.get(label, 0) + took_s, 2)

    def _launch(self, command: CommandSpec, request: RunCommand, label: str) -> CommandEnded:
        """Carry out a request, and return how the command ended. Raises `WorkerError` if it failed."""
        folder = Path(request.folder)
        timeout_s = self.timeout_s
        if request.server:  # its launcher keeps the time itself, so that it can say what took too long
            timeout_s += _SERVER_SHUTDOWN_S
            self._ready_marker = folder / READY_MARKER
        failure: WorkerFailure | None
        try:
            with self.launcher(label) as worker:
                ended: CommandEnded = worker.ask(request, CommandEnded, timeout_s)
        except WorkerError as error:
            failure = error.worker_failure
        else:
            failure = failures.failure_of_run(command, ended, folder, Path(request.tree.root), self.timeout_s)
            if request.variant == COMPILED and ended.code:
                self._failed_tests = {outcome.test for outcome in failures.failed_tests(ended)}
            if self._passes_the_failed_tests(request.variant, ended):
                failure = None
        self._ready_marker = None
        self.logs[label] = Printed(folder).log()
        if failure:
            raise WorkerError(failure, label, self.logs[label])
        return ended

    def _passes_the_failed_tests(self, variant: Variant, ended: CommandEnded) -> bool:
        """Whether this is an eager run in which all the tests pass that failed in the compiled one.

        That shows that compiling is the cause. Other tests may fail here only because they are forced eager.
        """
        passed = {outcome.test for outcome in ended.tests if outcome.outcome == "passed"}
        return variant == EAGER and bool(self._failed_tests) and self._failed_tests <= passed

    def _with_warm_start(self, command: CommandSpec, request: RunCommand, ended: CommandEnded) -> CommandEnded:
        """Return `ended` with a server's cold and warm times until ready. This may start the server once more."""
        server = ended.server
        if not request.server or not server or server.ready_s is None:
            return ended
        first_s = server.ready_s
        if request.cold:
            server = dataclasses.replace(server, cold_ready_s=first_s, ready_s=None)
        if warm_start.is_needed(self._case_config, first_s, was_cold=request.cold):
            only_the_start = dataclasses.replace(request.server, client=())
            request = dataclasses.replace(request, folder=tempfile.mkdtemp(dir=self._folder), server=only_the_start)
            again = self._launch(command, request, f"warm start of the {request.variant.label}").server
            if again and again.ready_s is not None:
                server = dataclasses.replace(server, ready_s=min(first_s, again.ready_s))
        return dataclasses.replace(ended, server=server)

    def run(self, command: CommandSpec, tree: Tree, variant: Variant) -> CommandRun:
        """Run the command once as this variant.

        Raises `WorkerError` unless it exited with code 0 and every process that compiled left a report.
        """
        request = self._request(command, tree, variant)
        folder = Path(request.folder)
        ended = self._launch(command, request, variant.label)
        if variant in (COMPILED, of_base(COMPILED)):
            ended = self._with_warm_start(command, request, ended)
        reports = [_read_report(file) for file in sorted(folder.glob("*.report"))]
        missing = list(ended.missing)
        for report in reports:
            missing += report.measurement.missing
        command = dataclasses.replace(command, calls=self._calls)
        return CommandRun(command, reports, Printed(folder), ended, tuple(dict.fromkeys(missing)))


def _read_report(file: Path) -> ProcessReport:
    """Return a process's report. If it was killed, graphs may have run since it was saved, and those are added."""
    report: ProcessReport = masked(adapter(ProcessReport).validate_python(json.loads(file.read_bytes())))
    coverage = report.measurement.coverage
    graph_runs, ops = run_counts.read(file.with_suffix(".counts"))
    if coverage is None or graph_runs <= coverage.graph_runs:
        return report
    coverage = dataclasses.replace(coverage, graph_runs=graph_runs, inside_ops=ops)
    return dataclasses.replace(report, measurement=dataclasses.replace(report.measurement, coverage=coverage))
