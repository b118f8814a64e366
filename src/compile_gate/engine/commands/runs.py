"""Runs a command once, as one variant, and collects its output and its reports."""

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.commands.printed import Printed
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.admission import Need
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema.cases import CommandSpec
from compile_gate.schema.commands import CommandEnded, ProcessReport, RunCommand
from compile_gate.schema.files import adapter
from compile_gate.schema.measurement import Missing
from compile_gate.schema.protocol import WorkerFailure, WorkerFailureKind
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import Variant
from compile_gate.text.masking import masked
from compile_gate.text.wording import quote

_MACHINE_FAULTS = ("OutOfMemory", "out of memory", "No space left", "InvalidCxxCompiler", "TritonMissing")
_WAITING = "waiting for the device, which it takes alone"


@dataclass(frozen=True)
class CommandRun:
    """What one successful run of a command reported and printed.

    `ignored_the_stance` means that the command was forced to run eagerly, and ran compiled code anyway.
    """

    command: CommandSpec
    reports: list[ProcessReport]
    printed: Printed
    ignored_the_stance: bool
    missing: tuple[Missing, ...] = ()  # the checks of the hooks that failed in any of its processes

    @property
    def packages(self) -> dict[str, str]:
        """The version of each package that the command's processes imported.

        The versions are sorted, so that if processes disagree, the one kept does not depend on their process ids.
        """
        return dict(sorted(package for report in self.reports for package in report.packages.items()))

    @property
    def ranks(self) -> list[int]:
        return sorted({*self.printed.ranks, *(report.rank for report in self.reports)}) or [0]


class Runs:
    """The runs of one case. `logs` keeps the end of what each variant printed, and `seconds` how long it took."""

    def __init__(self, runner: Runner, case_config: CaseConfig, folder: Path) -> None:
        self._runner, self._workspace, self._case_config, self._folder = runner, runner.workspace, case_config, folder
        self._doing = _WAITING
        self.logs: dict[str, str] = {}
        self.seconds: dict[str, float] = {}

    def activity(self) -> str:
        """Return what the case is doing now, for the progress message."""
        return f"{self._case_config.spec.id}: {self._doing}"

    def _request(self, command: CommandSpec, tree: Tree, variant: Variant) -> RunCommand:
        machine, cold = self._runner.machine, self._workspace.options.cold
        cache = self._folder / f"cache-{variant.revision.name}" if cold else self._workspace.cache.compiled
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
        )

    def _ask(self, request: RunCommand) -> CommandEnded:
        """Run the command in a fresh worker, with the device to itself, and return how it ended.

        Commands run one at a time, because two may want the same port, the same files or all of a GPU.
        """
        runner, spec, label = self._runner, self._case_config.spec, request.variant.label
        runner.admission.enter(spec.id, Need(size_bytes=None, alone=True))
        try:
            with runner.turns.working(len(runner.machine.gpus)):
                worker, began = self._workspace.launcher.bare(label), time.monotonic()
                self._doing = f"{label}, running"
                try:
                    timeout_s = spec.timeout_s or self._workspace.project.config.timeout / 1e6
                    ended: CommandEnded = worker.ask(request, CommandEnded, timeout_s)
                    return ended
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
        folder, worker_failure = Path(request.folder), None
        try:
            ended = self._ask(request)
        except WorkerError as error:
            worker_failure = error.worker_failure
        printed = Printed(folder)
        self.logs[variant.label] = log = printed.log()
        if worker_failure := worker_failure or _failure_of_run(ended, folder, printed, Path(tree.root)):
            raise WorkerError(worker_failure, variant.label, log)
        texts = (file.read_bytes() for file in sorted(folder.glob("*.report")))
        reports = [masked(adapter(ProcessReport).validate_python(json.loads(text))) for text in texts]
        missing = list(ended.missing)
        for report in reports:
            missing += report.measurement.missing
        return CommandRun(command, reports, printed, ended.ignored_the_stance, tuple(dict.fromkeys(missing)))


def _failure_of_run(ended: CommandEnded, folder: Path, printed: Printed, root: Path) -> WorkerFailure | None:
    """Return the failure if the command did not exit with code 0 or a process left no report, and else None."""
    if ended.code:
        how = f"exited with code {ended.code}" if ended.code > 0 else f"was killed by signal {-ended.code}"
        why = f": {quote(text)}" if (text := printed.exception()) else "."
        is_machine_fault = ended.code < 0 or any(sign in text for sign in _MACHINE_FAULTS)
        kind: WorkerFailureKind = "error" if is_machine_fault else "raised"
        return WorkerFailure(kind=kind, message=f"The command {how}{why}", location=printed.last_line(root))
    for file in folder.glob("*.unfinished"):
        why = file.read_text(encoding="utf-8") or "it was killed, or still ran when the command ended."
        return WorkerFailure(
            kind="error", message=f"A process of the command compiled, and could not be observed: {why}"
        )
    return None
