"""One case of a command: its plan, executed in workers, and the logs and traces that it leaves if it fails."""

import dataclasses
import shutil
from contextlib import closing
from pathlib import Path

from compile_gate.engine.cases import base_notes, conclusion, planner
from compile_gate.engine.cases.brief import Brief
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.cases.locate import located
from compile_gate.engine.cases.worker_host import WorkerHost
from compile_gate.engine.discovery import elsewhere, unmet
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.judge import inheritance
from compile_gate.records.baselines import relative_path
from compile_gate.records.errors import UsageError
from compile_gate.records.inputs import Inputs, combined
from compile_gate.records.protocol import Load
from compile_gate.records.results import CaseResult


def _keep_artifacts(host: WorkerHost, result: CaseResult, artifacts: Path) -> CaseResult:
    name = relative_path(result.runner, result.id).with_suffix("")
    folder = artifacts / name
    shutil.rmtree(folder, ignore_errors=True)
    failed = any(finding.severity == "fail" and finding.check != "baseline" for finding in result.findings)
    blind = result.measurement is not None and any(missing.blind for missing in result.measurement.missing)
    if not failed and not blind and not result.errors:
        return result
    try:
        folder.mkdir(parents=True)
        for label, text in host.logs.items():
            (folder / f"{label.replace(',', '').replace(' ', '-')}.log").write_text(text, encoding="utf-8")
        if failed and host.trace_dir.is_dir():
            shutil.copytree(host.trace_dir, folder, dirs_exist_ok=True)
    except OSError:
        return result
    return dataclasses.replace(result, artifacts=name.as_posix())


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


def run_in_workers(
    runner: Runner, brief: Brief, load: Load, base: BaseRevision | None = None, artifacts: Path | None = None
) -> tuple[CaseResult, Inputs | None]:
    """The result, and what the case read if that was watched."""
    if reason := elsewhere(brief.spec, runner.machine):
        return conclusion.not_for_this_device(brief, reason), None
    if reason := unmet(brief.spec):
        return conclusion.skipped(brief, reason), None
    host = WorkerHost(runner, brief, load, base, traced=artifacts is not None)
    with runner.workspace.heartbeat.watched(host.activity), closing(host):
        result = planner.run_case(brief, Executor(host).execute)
        result = dataclasses.replace(result, seconds=result.seconds | {"waiting": round(host.waited_s, 2)})
        result = _keep_artifacts(host, result, artifacts) if artifacts else result
        if artifacts and result.artifacts:
            seconds = runner.workspace.project.config.locate_timeout / 1e6
            result = located(host, brief, result, seconds, artifacts / result.artifacts)
    if base and brief.pairing:
        result = _tried_on_the_base(runner, brief, result, base)
    return result, combined(host.inputs.values()) if host.inputs else None
