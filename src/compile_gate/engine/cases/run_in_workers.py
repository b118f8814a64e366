"""One case of a command: its plan, executed in workers, and the logs and traces that it leaves if it fails."""

import dataclasses
import shutil
from contextlib import closing, suppress
from pathlib import Path

from compile_gate.engine.cases import conclusion, planner
from compile_gate.engine.cases.brief import Brief
from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.cases.steps import Build, Order
from compile_gate.engine.cases.worker_host import WorkerHost
from compile_gate.engine.discovery import elsewhere, unmet
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.records.baselines import relative_path
from compile_gate.records.protocol import Load
from compile_gate.records.results import CaseResult


def _write_traces(host: WorkerHost, brief: Brief, folder: Path) -> None:
    """Build once more with torch's tracing on, which would have slowed the measured build."""
    order = Order(build=Build(variant=brief.subject), readings=brief.readings(brief.subject))
    host.admit(brief.spec.exclusive)
    with suppress(WorkerError), host.working():
        group = BuildGroup(host.start(brief.subject), host.timeout_s)
        group.start(dataclasses.replace(host.request(order), trace_dir=str(folder / "compile-trace")))
        group.count(str(folder / "profile.json"))


def _keep_artifacts(host: WorkerHost, brief: Brief, result: CaseResult, artifacts: Path) -> CaseResult:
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
            (folder / f"{label.replace(' ', '-')}.log").write_text(text)
    except OSError:
        return result
    if failed:
        _write_traces(host, brief, folder)
    return dataclasses.replace(result, artifacts=name.as_posix())


def run_in_workers(
    runner: Runner, brief: Brief, load: Load, base: BaseRevision | None = None, artifacts: Path | None = None
) -> CaseResult:
    if reason := elsewhere(brief.spec, runner.machine):
        return conclusion.not_for_this_device(brief, reason)
    if reason := unmet(brief.spec):
        return conclusion.skipped(brief, reason)
    with closing(WorkerHost(runner, brief.spec, load, base)) as host:
        result = planner.run_case(brief, Executor(host).execute)
        return _keep_artifacts(host, brief, result, artifacts) if artifacts else result
