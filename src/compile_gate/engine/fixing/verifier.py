"""Keeps the rewrites that are verified so far, and takes further ones through every stage of verification."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

from compile_gate.engine.fixing import copies, trials, verification
from compile_gate.engine.fixing.candidates import RewriteFinder
from compile_gate.engine.fixing.problems import RepairTarget, problems_of
from compile_gate.engine.fixing.rewrites.source import Rewrite
from compile_gate.engine.fixing.trials import CaseRun
from compile_gate.engine.fixing.verification import Rejection
from compile_gate.engine.session import MeasuringSession
from compile_gate.errors import UsageError
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.repairs import PairedTimes
from compile_gate.schema.results import RIGHT
from compile_gate.schema.trees import Tree
from compile_gate.text.wording import quote


@dataclass(frozen=True)
class CaseProblems:
    """A run of a case, and its problems at the lines of the working tree."""

    run: CaseRun
    problems: Sequence[RepairTarget]


@dataclass(frozen=True)
class Verified:
    """What verifying some rewrites showed. `gone` holds the problems that they removed, in all cases."""

    cases: tuple[str, ...]
    gone: tuple[RepairTarget, ...]
    costs: tuple[str, ...]
    times: dict[str, PairedTimes]  # by case


def _is_affected(run: CaseRun, rewrite: Rewrite) -> bool:
    """Whether a case runs a function that a rewrite changes, or for a global rewrite imports its file."""
    if run.inputs is None or run.spec.command:  # it is not known what it runs
        return True
    path = str(rewrite.source.path)
    if rewrite.is_global:
        return path in run.inputs.sources
    return any(file == path and rewrite.changes_function_at(line) for file, line in run.inputs.ran)


class Verifier:
    """Verifies rewrites on copies of the project.

    `kept` holds the verified rewrites. For each case, `first` has its run without them, and `latest` its run with them.
    """

    def __init__(self, session: MeasuringSession, candidates: RewriteFinder, undo: ExitStack) -> None:
        self._session = session
        self._candidates = candidates
        self._checks = verification.checks_to_run(session)
        self._is_timed = "latency" in session.runner.workspace.options.checks
        self._original = undo.enter_context(self._copy([]))
        self.kept: list[Rewrite] = []
        self.first: dict[str, CaseProblems] = {}
        self.latest: dict[str, CaseProblems] = {}

    def _copy(self, rewrites: Sequence[Rewrite]) -> AbstractContextManager[Tree]:
        return copies.project_copy(self._session.runner.workspace, self._candidates.patch(rewrites).new)

    def measure_original(self, spec: CaseSpec) -> CaseRun:
        """Run the checks on the unpatched copy. Later rewrites are verified on every case that runs here."""
        run = trials.run_checks(self._session, spec, self._original, self._checks, locating=True)
        if run.own.verdict != "skip" and not run.own.errors:
            self.first[spec.id] = self.latest[spec.id] = CaseProblems(run, problems_of(run.results))
        return run

    def _run(self, case_id: str, rewrites: Sequence[Rewrite], tree: Tree) -> CaseProblems:
        before = self.latest[case_id].run
        try:
            run = trials.run_checks(self._session, before.spec, tree, self._checks, before=before)
        except UsageError as error:
            raise Rejection(f"The patched code cannot be measured: {error}") from None
        verification.require_a_run(run)
        move = partial(self._candidates.patch(rewrites).location_before, self._session.runner.workspace.project.root)
        return CaseProblems(run, [problem.moved(move) for problem in problems_of(run.results)])

    def removes_the_fault(self, case_id: str, rewrite: Rewrite) -> bool:
        """Whether a case has neither a wrong value nor a crash with this rewrite. Nothing is kept."""
        rewrites = [*self.kept, rewrite]
        with self._copy(rewrites) as tree:
            try:
                return not any(problem.needs_a_workaround for problem in self._run(case_id, rewrites, tree).problems)
            except Rejection:
                return False

    def _check_other_sides(self, run: CaseRun, regions: Sequence[str], new: Sequence[Rewrite]) -> None:
        """Invert each rewritten condition in both versions, so that the declared calls take its other side."""
        session = self._session
        for rewrite in new:
            for side in rewrite.other_sides:
                inverted = [*self.kept, *new, Rewrite(rewrite.source, "", (side.patched,))]
                with ExitStack() as undo:
                    patched = undo.enter_context(self._copy(inverted))
                    if side.raises:
                        verification.require_raising(session, run, patched)
                        continue
                    original = undo.enter_context(self._copy([Rewrite(rewrite.source, "", (side.original,))]))
                    try:
                        verification.require_same_in_eager(session, run, regions, patched, original)
                        checks = self._checks & (RIGHT | {"fallback", "variations"})
                        other_run = trials.run_checks(session, trials.only_up_to_its_regions(run), patched, checks)
                        verification.require_a_run(other_run)
                        verification.require_right_values(other_run, regions, was_inverted=True)
                    except Rejection as rejection:
                        raise Rejection(f"With the other side of the branch taken: {rejection}") from None

    def _time(self, before: CaseRun, after: CaseRun, patched: Tree, other: Tree, *, may_be_slower: bool) -> PairedTimes:
        """Time the patched copy beside the other, and raise `Rejection` if it is slower and may not be.

        If the other copy's compiled build did not run, its eager build is timed, and a slowdown is allowed.
        """
        against_eager = before.own.measurement is None
        regions = verification.changed_regions(before, after)
        sample = partial(
            verification.paired_times, self._session, after, regions, patched, other, against_eager=against_eager
        )
        if may_be_slower or against_eager:
            return sample()
        tolerance = self._session.case_config(after.spec, RIGHT).rules.latency.tolerance
        return verification.require_not_slower((sample() for _ in itertools.count()), tolerance)

    def _check_case(
        self,
        case_id: str,
        targets: Sequence[RepairTarget],
        rewrites: Sequence[Rewrite],
        tree: Tree,
        is_workaround: bool,
    ) -> tuple[CaseProblems, list[str]]:
        """Run the gate's checks on the patched copy, and compare its eager code with the original's."""
        before = self.latest[case_id]
        after = self._run(case_id, rewrites, tree)
        verification.require_gone(targets, before.run, after.run, before.problems, after.problems)
        costs = verification.new_costs(before.run, after.run, is_workaround=is_workaround)
        regions = verification.changed_regions(before.run, after.run)
        had_a_fault = any(problem.needs_a_workaround for problem in before.problems)
        if targets or not had_a_fault:
            verification.require_right_values(after.run, regions)
        if after.run.own.measurement or not after.run.spec.command:
            verification.require_same_in_eager(self._session, after.run, regions, tree, self._original)
        return after, costs

    def keep_if_verified(self, targets: Sequence[RepairTarget], new: Sequence[Rewrite]) -> Verified:
        """Add rewrites that remove these problems of one case to the patch, or raise `Rejection`.

        They are verified together with those already kept, on every case that runs the code that they change.
        """
        case_id = targets[0].target.case
        is_workaround = any(target.needs_a_workaround for target in targets)
        rewrites = [*self.kept, *new]
        others = [
            other_id
            for other_id, other in self.first.items()
            if other_id != case_id and any(_is_affected(other.run, rewrite) for rewrite in new)
        ]
        times = {}
        with ExitStack() as undo:
            tree = undo.enter_context(self._copy(rewrites))
            own, costs = self._check_case(case_id, targets, rewrites, tree, is_workaround)
            self._check_other_sides(own.run, verification.changed_regions(self.latest[case_id].run, own.run), new)
            after = {case_id: own}
            for other_id in others:
                try:
                    after[other_id], _ = self._check_case(other_id, (), rewrites, tree, is_workaround)
                except Rejection as rejection:
                    raise Rejection(f"In {quote(other_id)}, which runs the same code: {rejection}") from None
            if self._is_timed:
                previous = undo.enter_context(self._copy(self.kept)) if self.kept else self._original
                for timed_id, case in after.items():
                    if case.run.own.measurement:
                        before = self.latest[timed_id].run
                        times[timed_id] = self._time(before, case.run, tree, previous, may_be_slower=is_workaround)
        gone = []
        for checked_id, case in after.items():
            left = {problem.key for problem in case.problems}
            gone += [problem for problem in self.latest[checked_id].problems if problem.key not in left]
        self.latest |= after
        self.kept = rewrites
        return Verified(tuple(after), tuple(gone), tuple(costs), times)

    def time_whole_patch(self, case_id: str) -> PairedTimes | None:
        """Time a case with all that was kept beside the original. Return None if that fails."""
        with self._copy(self.kept) as tree:
            try:
                before, after = self.first[case_id].run, self.latest[case_id].run
                return self._time(before, after, tree, self._original, may_be_slower=True)
            except Rejection:
                return None
