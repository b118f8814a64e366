"""One case of a run: executed in workers, and tried on the base revision if it fails."""

import dataclasses
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from compile_gate.engine.cases import base_notes, conclusion, planner
from compile_gate.engine.cases.artifacts import copy_masked, keep_artifacts
from compile_gate.engine.cases.brief import Brief
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.cases.locate import located
from compile_gate.engine.cases.worker_host import WorkerHost
from compile_gate.engine.commands.run_command import run_command
from compile_gate.engine.discovery import elsewhere, unmet
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.judge import inheritance
from compile_gate.records.errors import UsageError
from compile_gate.records.inputs import Inputs, combined
from compile_gate.records.protocol import Load
from compile_gate.records.results import CaseResult


def _tried_on_the_base(runner: Runner, brief: Brief, result: CaseResult, base: BaseRevision) -> CaseResult:
    """A case that failed is run once more, whole and untimed, as the base revision has it."""
    against_stored = brief.pairing == "base"
    checks = inheritance.checks_to_try(result, brief.checks, against_stored=against_stored)
    if against_stored and result.verdict == "fail" and inheritance.other_software(result):
        result = base_notes.added(result, base_notes.OTHER_SOFTWARE)
    if not checks:
        return result
    try:
        if not (found := base.find(brief.ids_in_base, brief.spec.suite_file)):
            return base_notes.added(result, base_notes.LACKS_THE_CASE)
        theirs, inputs = run_in_workers(
            runner, dataclasses.replace(brief, spec=found[1], checks=checks, pairing=None), found[0]
        )
    except (WorkerError, UsageError) as error:
        return base_notes.added(result, base_notes.could_not_run(str(error)))
    doubt = base.doubt(inputs) if inputs else ""
    result = inheritance.with_inheritance(result, theirs, brief.rules, checks, may_acquit=against_stored and not doubt)
    spent = {"trying the base": round(sum(theirs.seconds.values()), 2)}
    result = dataclasses.replace(result, seconds=result.seconds | spent)
    if problem := next((error.message for error in theirs.errors if error.check is None), theirs.skip_reason):
        return base_notes.added(result, base_notes.could_not_run(problem + base.hint()))
    return base_notes.added(result, base_notes.cannot_acquit(doubt)) if doubt else result


def _run_workload(
    runner: Runner, brief: Brief, load: Load, base: BaseRevision | None, artifacts: Path | None
) -> tuple[CaseResult, Inputs | None]:
    host = WorkerHost(runner, brief, load, base, traced=artifacts is not None)
    with runner.workspace.heartbeat.watched(host.activity), closing(host):
        result = planner.run_case(brief, Executor(host).execute)
        result = dataclasses.replace(result, seconds=result.seconds | {"waiting": round(host.waited_s, 2)})
        result = keep_artifacts(result, artifacts, host.logs, host.trace_dir) if artifacts else result
        if artifacts and result.artifacts:
            seconds = runner.workspace.project.config.locate_timeout / 1e6
            unmasked = Path(tempfile.mkdtemp(dir=runner.workspace.scratch))
            result = located(host, brief, result, seconds, unmasked)
            with suppress(OSError):  # a full disk costs the script, and not the verdict
                copy_masked(unmasked, artifacts / result.artifacts)
    return result, combined(host.inputs.values()) if host.inputs else None


def run_in_workers(
    runner: Runner, brief: Brief, load: Load, base: BaseRevision | None = None, artifacts: Path | None = None
) -> tuple[CaseResult, Inputs | None]:
    """The result, and what the case read if that was watched."""
    if reason := elsewhere(brief.spec, runner.machine):
        return conclusion.not_for_this_device(brief, reason), None
    if reason := unmet(brief.spec):
        return conclusion.skipped(brief, reason), None
    result, inputs = (run_command if brief.spec.command else _run_workload)(runner, brief, load, base, artifacts)
    if base and brief.pairing:
        result = _tried_on_the_base(runner, brief, result, base)
    return result, inputs
