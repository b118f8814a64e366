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

from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.commands.printed import Printed
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.admission import Need
from compile_gate.engine.workers.process import Worker, WorkerError
from compile_gate.schema.cases import CommandSpec
from compile_gate.schema.commands import CommandEnded, ProcessReport, ReplayRequest, RunCommand
from compile_gate.schema.files import adapter
from compile_gate.schema.measurement import Missing
from compile_gate.schema.protocol import WorkerFailure, WorkerFailureKind
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import COMPILED, Variant
from compile_gate.system import isolation
from compile_gate.text.masking import masked
from compile_gate.text.wording import quote

_MACHINE_FAULTS = ("OutOfMemory", "out of memory", "No space left", "InvalidCxxCompiler", "TritonMissing")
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
    """The runs of one case. `logs` keeps the end of what each variant printed, and `seconds` how long it took."""

    def __init__(self, runner: Runner, case_config: CaseConfig, folder: Path) -> None:
        self._runner = runner
        self._workspace = runner.workspace
        self._case_config = case_config
        self._folder = folder
        self._doing = _WAITING
        self.timeout_s = case_config.spec.timeout_s or self._workspace.project.config.timeout / 1e6
        self._calls = self._workspace.options.calls or case_config.calls
        self.logs: dict[str, str] = {}
        self.seconds: dict[str, float] = {}

    def activity(self) -> str:
        """Return what the case is doing now, for the progress message."""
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
        )

    def replay_request(self, command: CommandSpec, tree: Tree, replay: ReplayRequest) -> RunCommand:
        """Return the request for a run that pauses at regions.

        That run is ended halfway. So where Linux allows it, what it writes to the project goes to a temporary folder.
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
        return dataclasses.replace(self._request(command, tree, COMPILED), seeded=True, replay=replay)

    @contextmanager
    def launcher(self, label: str) -> Iterator[Worker]:
        """Start a fresh worker for one run of the command, with the device to itself, and close it afterwards.

        Commands run one at a time, because two may want the same port, the same files or all of a GPU.
        """
        runner = self._runner
        spec = self._case_config.spec
        runner.admission.enter(spec.id, Need(size_bytes=None, alone=True))
        try:
            with runner.device_lock.working(len(runner.machine.gpus)):
                worker = self._workspace.launcher.bare(label)
                began = time.monotonic()
                self._doing = f"{label}, running"
                try:
                    yield worker
                finally:
                    worker.close()
                    self._doing = _WAITING
                    self.seconds[label] = round(self.seconds.get(label, 0) + time.monotonic() - began, 2)
        finally:
            runner.admission.leave(spec.id)

    def run(self, command: CommandSpec, tree: Tree, variant: Variant) -> CommandRun:
        """Run the command once as this variant.

        Raises `WorkerError` unless it exited with code 0 and every process that compiled left a report.
        """
        request = self._request(command, tree, variant)
        folder = Path(request.folder)
        worker_failure = None
        try:
            with self.launcher(variant.label) as worker:
                ended: CommandEnded = worker.ask(request, CommandEnded, self.timeout_s)
        except WorkerError as error:
            worker_failure = error.worker_failure
        printed = Printed(folder)
        log = printed.log()
        self.logs[variant.label] = log
        if not worker_failure:
            worker_failure = _failure_of_run(ended, folder, printed, Path(tree.root))
        if worker_failure:
            raise WorkerError(worker_failure, variant.label, log)
        texts = (file.read_bytes() for file in sorted(folder.glob("*.report")))
        reports = [masked(adapter(ProcessReport).validate_python(json.loads(text))) for text in texts]
        missing = list(ended.missing)
        for report in reports:
            missing += report.measurement.missing
        command = dataclasses.replace(command, calls=self._calls)
        return CommandRun(command, reports, printed, ended, tuple(dict.fromkeys(missing)))


def _failure_of_run(ended: CommandEnded, folder: Path, printed: Printed, root: Path) -> WorkerFailure | None:
    """Return the failure if the command did not exit with code 0 or a process left no report, and else None."""
    if ended.code:
        how = f"exited with code {ended.code}"
        if ended.code < 0:
            how = f"was killed by signal {-ended.code}"
        exception = printed.exception()
        why = f": {quote(exception)}" if exception else "."
        is_machine_fault = ended.code < 0 or any(sign in exception for sign in _MACHINE_FAULTS)
        kind: WorkerFailureKind = "error" if is_machine_fault else "raised"
        return WorkerFailure(kind=kind, message=f"The command {how}{why}", location=printed.last_line(root))
    for file in folder.glob("*.unfinished"):
        problem = file.read_text(encoding="utf-8")
        if ended.stopped and not problem:  # the gate itself killed it while it compiled
            continue
        why = problem or "it was killed while it compiled, or still compiled when the command ended."
        return WorkerFailure(
            kind="error", message=f"A process of the command compiled, and could not be observed: {why}"
        )
    return None
