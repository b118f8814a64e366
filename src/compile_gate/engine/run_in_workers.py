"""Runs one case in worker processes, and again on the base revision if it fails."""

import dataclasses
from pathlib import Path

from compile_gate.engine.cases import conclusion, planner
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.case_state import CaseState
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.commands.run_command import run_command
from compile_gate.engine.discovery import elsewhere, unmet
from compile_gate.engine.locating.failed_variation import with_artifacts
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.engine.worker_backend import WorkerBackend
from compile_gate.engine.workers.process import WorkerError
from compile_gate.errors import UsageError
from compile_gate.schema.inputs import Inputs, combined
from compile_gate.schema.protocol import Load
from compile_gate.schema.results import RIGHT, CaseResult
from compile_gate.verdict import inheritance, notes, steps


def _rerun_on_base(runner: Runner, case_config: CaseConfig, result: CaseResult, base: BaseRevision) -> CaseResult:
    """Rerun a failed case on the base revision, and return the result with any inherited failures marked.

    The base's own version of the case is run in full, but is not timed.
    """
    against_stored = case_config.pairing == "base"
    checks = inheritance.checks_to_try(result, case_config.checks, against_stored=against_stored)
    if against_stored and result.verdict == "fail" and inheritance.other_software(result):
        result = steps.add_note(result, notes.OTHER_SOFTWARE)
    if not checks:
        return result
    try:
        found = base.find(case_config.ids_in_base, case_config.spec.suite_file)
        if not found:
            return steps.add_note(result, notes.LACKS_THE_CASE)
        load, spec = found
        base_config = dataclasses.replace(case_config, spec=spec, checks=checks, pairing=None)
        base_result, inputs = run_in_workers(runner, base_config, load)
    except (WorkerError, UsageError) as error:
        return steps.add_note(result, notes.could_not_run(str(error)))
    doubt = base.doubt(inputs) if inputs else ""
    result = steps.mark_inherited(
        result, base_result, case_config.rules, checks, may_inherit=against_stored and not doubt
    )
    spent = {"trying the base": round(sum(base_result.seconds.values()), 2)}
    result = dataclasses.replace(result, seconds=result.seconds | spent)
    case_errors = (error.message for error in base_result.errors if error.check is None)
    problem = next(case_errors, base_result.skip_reason)
    if problem:
        return steps.add_note(result, notes.could_not_run(problem + base.hint()))
    if doubt:
        return steps.add_note(result, notes.cannot_rule_out(doubt))
    return result


def _remember_aligned_build(runner: Runner, case_config: CaseConfig, state: CaseState, result: CaseResult) -> None:
    """Remember whether the build with aligned random numbers agreed with eager, if it was compared."""
    if not state.compared or not state.compared.aligned or not result.measurement:
        return
    # Its values also give the distances from eager, so any finding about values may rest on it.
    has_differed = any(finding.check in RIGHT for finding in result.findings)
    runner.note_aligned_agreed(case_config, () if has_differed else state.random_digests)


def _run_workload(
    runner: Runner, case_config: CaseConfig, load: Load, base: BaseRevision | None, artifacts: Path | None
) -> tuple[CaseResult, Inputs | None]:
    """Run a workload's case. If it fails and `artifacts` is given, save its logs and trace any wrong value."""
    backend = WorkerBackend(runner, case_config, load, base, traced=artifacts is not None)
    with backend.in_use():
        plan = planner.CasePlan(case_config, Executor(backend).execute)
        result = plan.result()
        if load.tree.root == str(runner.workspace.project.root):  # and not another revision
            _remember_aligned_build(runner, case_config, plan.state, result)
        result = dataclasses.replace(result, seconds=result.seconds | {"waiting": round(backend.waited_s, 2)})
        if artifacts:
            logs, traces = backend.logs, backend.trace_dir
            result = with_artifacts(runner.workspace, backend, case_config, result, artifacts, logs, traces)
    if not backend.inputs:
        return result, None
    return result, combined(backend.inputs.values())


def run_in_workers(
    runner: Runner, case_config: CaseConfig, load: Load, base: BaseRevision | None = None, artifacts: Path | None = None
) -> tuple[CaseResult, Inputs | None]:
    """Run one case, or skip it if it cannot run here. Return its result, and what it read if that was tracked."""
    reason = elsewhere(case_config.spec, runner.machine)
    if reason:
        return conclusion.not_for_this_device(case_config, reason), None
    reason = unmet(case_config.spec)
    if reason:
        return conclusion.skipped(case_config, reason), None
    if case_config.spec.command:
        result, inputs = run_command(runner, case_config, load, base, artifacts)
    else:
        result, inputs = _run_workload(runner, case_config, load, base, artifacts)
    if base and case_config.pairing:
        result = _rerun_on_base(runner, case_config, result, base)
    return result, inputs
