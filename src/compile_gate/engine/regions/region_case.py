"""Runs the ordinary plan of a case on one paused region."""

import dataclasses
import tempfile
from contextlib import suppress
from pathlib import Path

from compile_gate.checks.shared import rounding
from compile_gate.engine.cases import conclusion, planner
from compile_gate.engine.cases.artifacts import copy_masked, keep_artifacts
from compile_gate.engine.cases.builds import RECORDED_PASSES
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.cases.steps import Build, BuildRequest
from compile_gate.engine.locating.search import located
from compile_gate.engine.regions.backend import RegionBackend
from compile_gate.engine.regions.replay_run import Pause
from compile_gate.engine.regions.script import ReplayedScript
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.errors import UsageError
from compile_gate.schema import protocol
from compile_gate.schema.measurement import by_rank
from compile_gate.schema.results import RIGHT, CaseResult
from compile_gate.schema.variants import EAGER

_NOT_REPEATABLE = "Two eager replays differ, so its calls change some state that the gate cannot put back."


def _eager_repeats(backend: RegionBackend, case_config: CaseConfig) -> bool:
    """Whether a second eager build gives the values of the first.

    If it does not, the compiled build began from another state than eager did, and a difference proves nothing.
    """
    again = of_base(EAGER)  # only for a name under which it does not overwrite the first recording
    build_request = BuildRequest(build=Build(variant=again), recorded=case_config.recorded)
    try:
        group = backend.start(again)
        group.start(backend.request(build_request), RECORDED_PASSES)
        comparison = group.compare(protocol.Compare(subject=again, eager=EAGER, tolerances=case_config.tolerances))
    except WorkerError:
        return False
    finally:
        backend.stop()
    return not any(map(rounding.proves_a_fault, by_rank(comparison)))


def _result_of_plan(backend: RegionBackend, script: ReplayedScript, case_config: CaseConfig) -> CaseResult:
    """Return the region's result.

    The command's first run has shown that the code runs. So a build that fails here is the replay's fault, and the
    region is then not measured.
    """
    try:
        result = planner.run_case(case_config, Executor(backend).execute)
    except UsageError as error:
        script.is_spoiled = True
        return conclusion.not_replayed(case_config, str(error))
    if result.measurement is None:
        reasons = [error.message for error in result.errors]
        reasons += [detail for finding in result.findings for detail in finding.details]
        return conclusion.not_replayed(case_config, next(iter(reasons), "Its replay failed."))
    if result.verdict == "error" and case_config.stored is None:  # a probe failed, and no baseline relies on it
        return conclusion.not_replayed(case_config, result.errors[0].message)
    has_wrong_value = any(finding.check in RIGHT and finding.severity == "fail" for finding in result.findings)
    if has_wrong_value and not _eager_repeats(backend, case_config):
        script.is_spoiled = True
        return conclusion.not_replayed(case_config, _NOT_REPEATABLE)
    return result


def check_region(
    runner: Runner, case_config: CaseConfig, script: ReplayedScript, pause: Pause, artifacts: Path | None
) -> CaseResult:
    """Check the region at which the script is paused, and return its result."""
    if pause.problem or pause.environment is None:
        script.is_spoiled = True
        return conclusion.not_replayed(case_config, pause.problem)
    case_config = dataclasses.replace(case_config, environment=pause.environment)
    with tempfile.TemporaryDirectory(dir=runner.workspace.scratch, ignore_cleanup_errors=True) as folder:
        backend = RegionBackend(runner, case_config, script, pause, Path(folder))
        result = _result_of_plan(backend, script, case_config)
        if artifacts:
            result = keep_artifacts(result, artifacts, {"replay": pause.workers[0].log.text()})
        if artifacts and result.artifacts:
            unmasked = Path(tempfile.mkdtemp(dir=folder))
            result = located(
                backend, case_config, result, runner.workspace.project.config.locate_timeout / 1e6, unmasked
            )
            with suppress(OSError):  # a full disk loses the reproduction script, but does not change the verdict
                copy_masked(unmasked, artifacts / result.artifacts)
    return result
