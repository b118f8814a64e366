"""Runs the ordinary plan of a case on one region, one run of the command at a time."""

import dataclasses
import shutil
from pathlib import Path

from compile_gate.checks.registry import CHECKS
from compile_gate.checks.shared import rounding
from compile_gate.engine.cases import conclusion, steps
from compile_gate.engine.cases.builds import RECORDED_PASSES
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.cases.planner import CasePlan
from compile_gate.engine.locating.failed_variation import with_artifacts
from compile_gate.engine.regions.backend import RegionBackend
from compile_gate.engine.regions.replay_run import Pause
from compile_gate.engine.regions.script_pair import ScriptPair
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.errors import UsageError
from compile_gate.schema import protocol
from compile_gate.schema.measurement import by_rank
from compile_gate.schema.results import RIGHT, CaseResult
from compile_gate.schema.variants import EAGER, EAGER_AGAIN
from compile_gate.verdict import notes
from compile_gate.verdict.steps import add_note

_NOT_REPEATABLE = (
    "Two eager replays differ, so its calls change some state that the gate cannot put back. "
    "To check it, declare it as a case of a suite, with that state in `state=` or `reset=`."
)


def _why_unmeasured(result: CaseResult) -> str:
    """Return the reason why a result has no measurement."""
    reasons = [error.message for error in result.errors]
    reasons += [detail for finding in result.findings for detail in finding.details]
    return next(iter(reasons), "Its replay failed.")


class RegionCase:
    """Checks one region. `result` is None until that is done.

    One run of the command is enough for every check. Only a further timing sample needs fresh processes. The plan then
    waits for the next run, which is shared by all regions that need another sample.
    """

    def __init__(
        self, runner: Runner, case_config: CaseConfig, scripts: ScriptPair, pause: Pause, folder: Path
    ) -> None:
        assert pause.environment
        self._runner = runner
        self._case_config = dataclasses.replace(
            case_config, environment=pause.environment, pairs_side_by_side=scripts.side_by_side
        )
        self._scripts = scripts
        self._pause = pause
        self._folder = folder
        self._backend = RegionBackend(runner, self._case_config, scripts, pause.region.name, folder)
        self._plan = CasePlan(self._case_config, Executor(self._backend, self._backend.discard_run).execute)
        self._sample = 0  # the timing sample that the live runs of the command serve
        self._interim_result: CaseResult | None = None  # the result to fall back on if a later run fails
        self.result: CaseResult | None = None

    def _sample_of_next_step(self) -> int:
        """Return the number of the timing sample that the plan's next step belongs to."""
        step = self._plan.step
        if isinstance(step, steps.StartStep):
            return step.requests[0].build.sample
        if isinstance(step, steps.FindBaseStep):
            # This step kills the live run, which other regions may still need. So it counts toward the next sample.
            return len(self._plan.state.samples)
        return self._sample

    def _follow_the_plan(self) -> CaseResult | None:
        """Do steps until the plan is done, and return its result. Return None if it needs another run first."""
        while not isinstance(self._plan.step, steps.Done):
            sample = self._sample_of_next_step()
            if sample != self._sample:
                self._sample = sample
                if self._plan.state.measurements:
                    self._interim_result = conclusion.judged(self._case_config, self._plan.state)[0]
                return None
            self._plan.advance()
        return self._plan.result()

    def _second_eager_build_differs(self) -> bool:
        """Whether a second eager build gives other values than the first. Raises `WorkerError` if that build fails.

        If the values differ, the calls change state that the gate cannot restore. The compiled build then did not
        start from the same state as eager, so a mismatch between them is no sign of a compiler bug.
        """
        build_request = steps.BuildRequest(build=steps.Build(variant=EAGER_AGAIN), recorded=self._case_config.recorded)
        try:
            group = self._backend.start(EAGER_AGAIN)
            group.start(self._backend.request(build_request), RECORDED_PASSES)
            request = protocol.Compare(subject=EAGER_AGAIN, eager=EAGER, tolerances=self._case_config.tolerances)
            comparison = group.compare(request)
        finally:
            self._backend.stop()
        return any(map(rounding.proves_a_fault, by_rank(comparison)))

    def _reason_to_discard(self, result: CaseResult) -> str:
        """Return why the result says nothing about the user's code, or an empty string if it stands.

        The command's first run has shown that the code runs. So a build that fails here is the replay's fault.
        """
        if result.measurement is None:
            return _why_unmeasured(result)
        own_errors = [error for error in result.errors if error.check is None or error.check in CHECKS]
        # One of the gate's probes failed, and no baseline relies on it. The error of a plugin's check always stands.
        if own_errors and result.verdict == "error" and self._case_config.stored is None:
            return own_errors[0].message
        if not any(finding.check in RIGHT and finding.severity == "fail" for finding in result.findings):
            return ""
        try:
            differs = self._second_eager_build_differs()
        except WorkerError:  # without a second eager build, the mismatch is still reported
            return ""
        if differs:
            self._scripts.change.needs_restart = True
            return _NOT_REPEATABLE
        return ""

    def _finish(self, result: CaseResult, artifacts: Path | None) -> CaseResult:
        """Return the final result, with its logs saved and any wrong value traced to its line."""
        if self._interim_result and result.measurement is None:
            result = add_note(self._interim_result, notes.could_not_time_again(_why_unmeasured(result)))
        reason = self._reason_to_discard(result)
        if reason:
            result = conclusion.not_replayed(self._case_config, reason)
        if not artifacts:
            return result
        logs = {"replay": self._pause.workers[0].log.text()}
        result = with_artifacts(self._runner.workspace, self._backend, self._case_config, result, artifacts, logs)
        if any(finding.check == "variations" and finding.origin for finding in result.findings):
            self._backend.discard_run()  # Dynamo would remember the input sizes that the search tried
        return result

    def use_this_run(self, artifacts: Path | None) -> None:
        """Do all that one run of the command allows. Unless that sets `result`, call it again with fresh runs."""
        try:
            result = self._follow_the_plan()
        except UsageError as error:
            self._scripts.change.needs_restart = True
            self.result = conclusion.not_replayed(self._case_config, str(error))
        else:
            if result:
                self.result = self._finish(result, artifacts)
        if self.result:  # its recorded values may take gigabytes of disk, which the next region needs
            shutil.rmtree(self._folder, ignore_errors=True)
