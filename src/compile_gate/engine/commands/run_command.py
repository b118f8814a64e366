"""One command, from its brief to its result."""

import dataclasses
import tempfile
from pathlib import Path

from compile_gate.engine.cases.artifacts import keep_artifacts
from compile_gate.engine.cases.brief import Brief
from compile_gate.engine.cases.knowledge import Known
from compile_gate.engine.commands.plan import Plan
from compile_gate.engine.commands.runs import Run, Runs
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.records.inputs import Inputs
from compile_gate.records.protocol import Load
from compile_gate.records.results import CaseResult
from compile_gate.records.variants import Revision, Variant


def run_command(
    runner: Runner, brief: Brief, load: Load, base: BaseRevision | None, artifacts: Path | None
) -> tuple[CaseResult, Inputs | None]:
    sides, known = {Revision.CHANGE: (load, brief.spec)}, Known()
    if base and brief.pairing == "against":
        try:
            if (found := base.find(brief.ids_in_base, brief.spec.suite_file)) and found[1].command:
                sides[Revision.BASE] = found
            known = Known(base="present" if Revision.BASE in sides else "absent")
        except WorkerError as error:
            known = Known(base="absent", base_problem=str(error))
    with tempfile.TemporaryDirectory(dir=runner.workspace.scratch, ignore_cleanup_errors=True) as folder:
        runs = Runs(runner, brief, Path(folder))

        def run(variant: Variant) -> Run:
            side, spec = sides[variant.revision]
            assert spec.command
            return runs.run(spec.command, side.tree, variant)

        plan = Plan(brief, run, base.doubt if base else lambda inputs: "")
        with runner.workspace.heartbeat.watched(runs.activity):
            result = dataclasses.replace(plan.result(known), seconds=runs.seconds)
    return keep_artifacts(result, artifacts, runs.logs) if artifacts else result, plan.inputs
