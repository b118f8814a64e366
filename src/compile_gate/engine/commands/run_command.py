"""Runs the case of one command, from its config to its result."""

import dataclasses
import tempfile
from pathlib import Path

from compile_gate.engine.cases import planner
from compile_gate.engine.cases.artifacts import keep_artifacts
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.cases.steps import Failed, Step, StepOutcome
from compile_gate.engine.commands.backend import CommandBackend
from compile_gate.engine.commands.runs import Runs
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.protocol import Load
from compile_gate.schema.results import CaseResult
from compile_gate.schema.variants import EAGER


def _as_error_of_the_command(failed: Failed) -> Failed:
    """Return a compiled run's failure as one that compiling is not to blame for.

    The message stays that of the compiled run. The eager run's could mislead, since forcing eager mode breaks other
    things too, such as a test that counts compiles.
    """
    return dataclasses.replace(failed, variant=EAGER, failure=dataclasses.replace(failed.failure, phase="run"))


def run_command(
    runner: Runner, case_config: CaseConfig, load: Load, base: BaseRevision | None, artifacts: Path | None
) -> tuple[CaseResult, Inputs | None]:
    """Check one script of `[[commands]]`, and return its result and the inputs that its compiled run read."""
    with tempfile.TemporaryDirectory(dir=runner.workspace.scratch, ignore_cleanup_errors=True) as folder:
        runs = Runs(runner, case_config, Path(folder))
        backend = CommandBackend(case_config, runs, load.tree, base)
        executor = Executor(backend)

        def execute(step: Step) -> tuple[StepOutcome, float]:
            outcome, seconds = executor.execute(step)
            if isinstance(outcome, Failed) and backend.fails_eagerly_too:
                outcome = _as_error_of_the_command(outcome)
            return outcome, seconds

        with runner.workspace.heartbeat.watched(runs.activity, runs.is_waiting):
            result = planner.run_case(case_config, execute)
    result = dataclasses.replace(result, seconds=runs.seconds, build_seconds={})
    if artifacts:
        result = keep_artifacts(result, artifacts, runs.logs)
    return result, backend.inputs
