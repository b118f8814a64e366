"""Runs the case of one command, from its config to its result."""

import dataclasses
import tempfile
from pathlib import Path

from compile_gate.engine.cases.artifacts import keep_artifacts
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.case_state import CaseState
from compile_gate.engine.commands.plan import Plan
from compile_gate.engine.commands.runs import CommandRun, Runs
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.protocol import Load
from compile_gate.schema.results import CaseResult
from compile_gate.schema.variants import Revision, Variant


def run_command(
    runner: Runner, case_config: CaseConfig, load: Load, base: BaseRevision | None, artifacts: Path | None
) -> tuple[CaseResult, Inputs | None]:
    """Check one script of `[[commands]]`, and return its result and the inputs that its compiled run read."""
    sides = {Revision.CHANGE: (load, case_config.spec)}
    state = CaseState()
    if base and case_config.pairing == "against":
        try:
            found = base.find(case_config.ids_in_base, case_config.spec.suite_file)
            if found and found[1].command:
                sides[Revision.BASE] = found
                state = CaseState(base="present")
            else:
                state = CaseState(base="absent")
        except WorkerError as error:
            state = CaseState(base="absent", base_problem=str(error))
    with tempfile.TemporaryDirectory(dir=runner.workspace.scratch, ignore_cleanup_errors=True) as folder:
        runs = Runs(runner, case_config, Path(folder))

        def run(variant: Variant) -> CommandRun:
            side, spec = sides[variant.revision]
            assert spec.command
            return runs.run(spec.command, side.tree, variant)

        def reason_to_doubt_base(inputs: Inputs) -> str:
            return base.doubt(inputs) if base else ""

        plan = Plan(case_config, run, reason_to_doubt_base)
        with runner.workspace.heartbeat.watched(runs.activity):
            result = dataclasses.replace(plan.result(state), seconds=runs.seconds)
    if artifacts:
        result = keep_artifacts(result, artifacts, runs.logs)
    return result, plan.inputs
