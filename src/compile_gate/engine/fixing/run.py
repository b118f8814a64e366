"""Carries out `compile-gate fix`, from options to a patch."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack

from compile_gate.checks.shared.known_events import total
from compile_gate.config.project import Project
from compile_gate.engine.fixing import problems
from compile_gate.engine.fixing.candidates import RewriteFinder
from compile_gate.engine.fixing.patches import Patch
from compile_gate.engine.fixing.problems import RepairTarget
from compile_gate.engine.fixing.search import RepairSearch
from compile_gate.engine.fixing.trials import CaseRun
from compile_gate.engine.fixing.verifier import Verifier
from compile_gate.engine.options import Options
from compile_gate.engine.run import Progress
from compile_gate.engine.session import MeasuringSession, open_session
from compile_gate.engine.workers.process import Cancelled, WorkerError
from compile_gate.schema.fix_results import FixResults, PatchedCase
from compile_gate.schema.repairs import PairedTimes
from compile_gate.schema.results import Failure, Results
from compile_gate.text.masking import masked
from compile_gate.text.quantities import show
from compile_gate.text.wording import plural
from compile_gate.verdict import repairs


def _counts(run: CaseRun) -> tuple[float | None, float | None]:
    """Return the numbers of graph breaks and of recompiles, or None for both if the compiled build did not run."""
    if run.own.measurement is None:
        return None, None
    return total(problems.break_events(run.own)), problems.recompile_count(run.own)


class _FixRun:
    """A run in progress. What it has verified stays valid if the run is stopped."""

    def __init__(self, session: MeasuringSession, undo: ExitStack, earlier: Results | None) -> None:
        self._session = session
        self._earlier = earlier
        self._candidates = RewriteFinder(session.runner.workspace.project.root)
        self._verifier = Verifier(session, self._candidates, undo)
        self._search = RepairSearch(self._verifier, self._candidates, session.progress.say)
        self._times: dict[str, PairedTimes | None] = {}
        self._unmeasured = [spec.id for spec in session.cases]
        self.errors = list(session.catalogue.errors)
        self.was_stopped = False

    def _wanted(self, case_id: str) -> list[RepairTarget]:
        """Return the problems of a case, or with earlier results only those that failed there."""
        found = self._verifier.first[case_id].problems
        if self._earlier is None:
            return list(found)
        return [problem for problem in found if repairs.is_reported(problem.target, self._earlier)]

    def work(self) -> None:
        """Measure every case as it is, and then repair one after another."""
        for spec in self._session.cases:
            self._session.progress.say(f"{spec.id}: measuring the code as it is")
            run = self._verifier.measure_original(spec)
            self.errors += [dataclasses.replace(error, phase=f"{spec.id}, {error.phase}") for error in run.own.errors]
            self._unmeasured.remove(spec.id)
        for case_id, case in self._verifier.first.items():
            self._search.repair(case.run.spec, self._wanted(case_id))
        for case_id, steps in self._search.times.items():
            if len(steps) > 1:
                self._times[case_id] = self._verifier.time_whole_patch(case_id)

    def _cases(self) -> list[PatchedCase]:
        cases = []
        for case_id, first in self._verifier.first.items():
            breaks_before, recompiles_before = _counts(first.run)
            breaks_after, recompiles_after = _counts(self._verifier.latest[case_id].run)
            steps = self._search.times[case_id]
            case = PatchedCase(
                id=case_id,
                breaks_before=breaks_before,
                breaks_after=breaks_after,
                recompiles_before=recompiles_before,
                recompiles_after=recompiles_after,
                times=steps[0] if len(steps) == 1 else self._times.get(case_id),
            )
            cases.append(case)
        return cases

    def conclude(self, notes: Sequence[str]) -> tuple[FixResults, Patch]:
        session, notes = self._session, list(notes)
        if self._unmeasured:
            self.errors.append(Failure(phase="run", message=f"{plural(len(self._unmeasured), 'case')} did not run."))
        left_out = len(session.catalogue.cases) - len(session.cases)
        kept = self._search.repairs
        if left_out and kept and self._earlier:  # a pull request's comment shows repairs, but not notes
            untried = f"It was not tried on {plural(left_out, 'other case')}, which may run the same code."
            kept = [dataclasses.replace(repair, changes=(untried, *repair.changes)) for repair in kept]
        elif left_out and kept:
            notes.append(f"The patch was not tried on {plural(left_out, 'case')} that this run did not select.")
        if "latency" not in session.runner.workspace.options.checks and self._search.repairs:
            notes.append("The patch was not timed, since `latency` is left out.")
        wanted = [problem for case_id in self._verifier.first for problem in self._wanted(case_id)]
        results = FixResults(
            repairs=tuple(kept),
            declined=tuple(self._search.declined(wanted)),
            cases=tuple(self._cases()),
            notes=tuple(notes),
            errors=tuple(self.errors),
            stopped=self.was_stopped,
        )
        return masked(results), self._candidates.patch(self._verifier.kept)


def fix(
    project: Project, options: Options, progress: Progress, budget_s: float, earlier: Results | None = None
) -> tuple[FixResults, Patch]:
    """Return the verified repairs, and the patch that holds them all. Raises `Cancelled` if it is stopped at the start.

    With `earlier` results of `check`, only what failed there is repaired.
    """
    with open_session(project, options, progress) as session, ExitStack() as undo:
        current = _FixRun(session, undo, earlier)
        notes = []
        with session.stopping_after(budget_s) as ran_out:
            try:
                current.work()
            except Cancelled:
                if ran_out.is_set():
                    notes.append(f"The budget of {show(budget_s * 1e6, 'us')} ran out. All that is shown was verified.")
                else:
                    current.was_stopped = True
                    current.errors.append(Failure(phase="run", message="The run was stopped."))
            except WorkerError as error:
                current.errors.append(error.failure)
        return current.conclude(notes)
