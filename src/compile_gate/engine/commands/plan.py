"""Decides which runs a command needs, and turns them into the result of its case."""

import dataclasses
from collections.abc import Callable

from compile_gate.checks.shared import printed_numbers
from compile_gate.engine.cases import conclusion
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.case_state import CaseState
from compile_gate.engine.cases.steps import Failed
from compile_gate.engine.commands import reports
from compile_gate.engine.commands.runs import CommandRun
from compile_gate.engine.workers.process import WorkerError
from compile_gate.errors import GateError
from compile_gate.schema.inputs import Inputs, combined
from compile_gate.schema.measurement import BaselineData, Measurement, Missing, Region, by_rank, of_ranks
from compile_gate.schema.protocol import Built
from compile_gate.schema.results import CaseResult
from compile_gate.schema.values import Comparison, rtol_of
from compile_gate.schema.variants import ALIGNED, COMPILED, EAGER, Variant
from compile_gate.text.wording import quote

_VALUE_CHECKS = ("numerics", "outputs")
_NOISY = Missing(
    check="numerics", reason="two eager runs print different numbers", fix="Seed all that the command draws from."
)
_NOT_EAGER = Missing(
    check="numerics",
    reason="the command runs code that was compiled ahead of time even when it is forced eager",
    fix='To compare an AOTInductor package with its model, declare a case with `compiler="aoti"`.',
)
Values = list[printed_numbers.Values]  # by rank
Noises = list[dict[str, printed_numbers.PrintedNoise]]  # by rank


class _RunError(Exception):
    """A failed run of the command, with the variant that it ran as."""

    def __init__(self, variant: Variant, error: WorkerError) -> None:
        self.failed = Failed(variant=variant, worker_failure=error.worker_failure, failure=error.failure)


def _dtype(run: CommandRun) -> str:
    """Return the least precise dtype that the run reported, or float32 if none is less precise than that."""
    return max(["float32", *(report.coarsest_dtype for report in run.reports)], key=rtol_of)


def _values(run: CommandRun, ranks: list[int]) -> Values:
    """Return the numbers that each rank printed, or raise `GateError` if a pattern matches on no rank."""
    found: Values = [run.printed.values(run.command.values, rank) for rank in ranks]
    matched = {name for rank_values in found for name in rank_values}
    for name in run.command.values.keys() - matched:
        raise GateError(f"the pattern of {quote(name)} matches nothing that the command prints")
    return found


def _differ(ranks: list[Comparison]) -> bool:
    """Whether a printed number differs on any rank."""
    return any(map(printed_numbers.differing_names, ranks))


def _differ_by_nan_or_inf(ranks: list[Comparison]) -> bool:
    """Whether a printed number differs on any rank because it is NaN or infinite."""
    differences = (difference for rank in ranks for difference in rank.differences)
    return any(difference.elements and difference.elements.largest_error is None for difference in differences)


def inputs_of(run: CommandRun) -> Inputs:
    """Return the inputs that a run's processes reported, marked as incomplete because it is a command."""
    reported = [report.inputs for report in run.reports if report.inputs]
    return combined([Inputs(unseen=("it is a command",)), *reported])


def _regions_of(data: BaselineData | None) -> tuple[Region, ...]:
    """Return the regions that a baseline or a measurement lists."""
    if data and data.coverage and data.coverage.regions:
        return data.coverage.regions
    return ()


class Plan:
    """The runs that it takes to check one command.

    `run` runs one variant. `doubt` says why a run of the base revision may have used some of the change's code.
    """

    def __init__(
        self, case_config: CaseConfig, run: Callable[[Variant], CommandRun], doubt: Callable[[Inputs], str]
    ) -> None:
        self._case_config = case_config
        self._run = run
        self._doubt = doubt
        self._wanted = [check for check in _VALUE_CHECKS if check in case_config.measured]
        self._lost_to_failed_hooks: list[Missing] = []
        self._known_regions = _regions_of(case_config.stored)
        self.inputs: Inputs | None = None

    def _run_variant(self, variant: Variant) -> CommandRun:
        """Run one variant, and raise `_RunError` if it fails."""
        try:
            run = self._run(variant)
        except WorkerError as error:
            raise _RunError(variant, error) from None
        self._lost_to_failed_hooks += run.missing
        return run

    def _compiled(self) -> CommandRun:
        """Run the command compiled.

        If it raises, it is run eagerly too. If that also fails, compilation is not to blame, and the case ends in an
        error. That has the compiled run's message, since forcing eager can break more, such as a test that counts
        compiles.
        """
        try:
            return self._run_variant(COMPILED)
        except _RunError as error:
            if error.failed.worker_failure.kind == "raised":
                self._fail_if_eager_fails_too(error)
            raise

    def _fail_if_eager_fails_too(self, error: _RunError) -> None:
        """Run the command eagerly. If that fails, raise the compiled run's `error` as an error of the command."""
        try:
            self._run_variant(EAGER)
        except _RunError:
            failure = dataclasses.replace(error.failed.failure, phase="run")
            error.failed = dataclasses.replace(error.failed, variant=EAGER, failure=failure)
            raise error from None

    def _compare(self, ours: Values, theirs: Values, dtype: str, noise: Noises | None = None) -> list[Comparison]:
        """Compare each rank's compiled numbers (`ours`) with its eager ones (`theirs`), allowing for `noise`."""
        if not noise:
            noise = [{} for _ in ours]
        ranks = zip(ours, theirs, noise, strict=True)
        return [
            printed_numbers.compare(own, eager, dtype, self._case_config.rules.numerics, allowed)
            for own, eager, allowed in ranks
        ]

    def _compare_with_eager(self, run: CommandRun, eager: Values) -> tuple[list[Comparison], bool]:
        """Return each rank's comparison, and whether a second eager run printed other numbers than the first."""
        compiled = _values(run, run.ranks)
        dtype = _dtype(run)
        found = self._compare(compiled, eager, dtype)
        if not _differ(found) or _differ_by_nan_or_inf(found):
            return found, False
        # Compiled code draws different random numbers from eager, so run it again with eager's.
        aligned = _values(self._run_variant(ALIGNED), run.ranks)
        found = self._compare(aligned, eager, dtype)
        is_noisy = False
        noise: Noises = [{} for _ in eager]
        if _differ(found):
            both_runs = zip(eager, _values(self._run_variant(EAGER), run.ranks), strict=True)
            noise = [
                printed_numbers.noise_of_eager(*pair, dtype, self._case_config.rules.numerics) for pair in both_runs
            ]
            found = self._compare(aligned, eager, dtype, noise)
            is_noisy = any(noise)
        if _differ(found):
            return found, is_noisy
        # The aligned run matches eager, but it is not the code that the user runs. So compare the normal compiled run
        # too, allowing for its different random numbers.
        noise = [printed_numbers.noise_of_other_draws(*rank) for rank in zip(compiled, eager, noise, strict=True)]
        return self._compare(compiled, eager, dtype, noise), is_noisy

    def _measured(self, run: CommandRun, eager: Values | None, missing: tuple[Missing, ...] = ()) -> Measurement:
        """Return a run's measurement for all ranks. Its outputs are the numbers that eager printed."""
        spec = dataclasses.replace(self._case_config.spec, command=run.command)
        ranks = []
        for index, rank in enumerate(run.ranks):
            measurements = [report.measurement for report in run.reports if report.rank == rank]
            definition = spec.definition(None)
            outputs = None
            if eager and eager[index]:
                outputs = printed_numbers.outputs(eager[index], _dtype(run))
            elif eager:  # another rank prints the values
                del definition["values"]
            now = reports.joined(measurements, self._case_config.environment, self._known_regions, run.ended)
            now = dataclasses.replace(now, definition=definition, outputs=outputs, missing=missing)
            ranks.append(reports.without_checks(now, self._lost_to_failed_hooks))
        return of_ranks(ranks)

    def _with_eager(self, run: CommandRun) -> tuple[Values | None, Comparison | None, tuple[Missing, ...]]:
        """Return eager's numbers, the comparison with them, and what could not be measured."""
        eager_run = self._run_variant(EAGER)
        eager = _values(eager_run, run.ranks)
        if "numerics" not in self._wanted:
            return eager, None, ()
        found, is_noisy = self._compare_with_eager(run, eager)
        # If the eager run is not repeatable or not really eager, a difference still fails, but agreement proves
        # nothing.
        missing = []
        if is_noisy and not _differ(found):
            missing.append(_NOISY)
        if eager_run.ended.ignored_the_stance and not _differ(found):
            missing.append(_NOT_EAGER)
        comparison = None
        if not missing or any(rank.differences for rank in found):
            comparison = of_ranks(found)
        if is_noisy and "outputs" in self._wanted:
            return None, comparison, (*missing, dataclasses.replace(_NOISY, check="outputs"))
        return eager, comparison, tuple(missing)

    def _with_the_change(self, state: CaseState, run: CommandRun) -> CaseState:
        """Return the state with the change's measurement and, if values are checked, its comparison with eager."""
        eager = None
        comparison = None
        missing: tuple[Missing, ...] = ()
        try:
            if self._wanted:
                eager, comparison, missing = self._with_eager(run)
        except GateError as error:
            lost = (Missing(check=check, reason=str(error), blind=True, users_code=True) for check in self._wanted)
            missing = tuple(lost)
        now = self._measured(run, eager, missing)
        self._known_regions = _regions_of(now)  # the base's regions take the same names
        measurements = {COMPILED: now}
        return dataclasses.replace(
            state, comparison=comparison, measurements=measurements, built={COMPILED: Built(packages=run.packages)}
        )

    def _with_the_base(self, state: CaseState) -> CaseState:
        """Run the command in the base revision, and return the state with that measurement."""
        base = of_base(COMPILED)
        try:
            run = self._run_variant(base)
            eager = None
            if "outputs" in self._wanted and run.command.values:
                eager = _values(self._run_variant(of_base(EAGER)), run.ranks)
        except _RunError as error:
            if error.failed.worker_failure.kind != "raised":
                raise
            return dataclasses.replace(state, base="absent", base_problem=error.failed.worker_failure.message)
        except GateError:
            eager = None
        return dataclasses.replace(
            state,
            measurements=state.measurements | {base: self._measured(run, eager)},
            built=state.built | {base: Built()},
            base_doubt=self._doubt(inputs_of(run)),
        )

    def _with_warm_memory(self, state: CaseState) -> CaseState:
        """Run the command again, and return the state with the memory use of that run.

        Compiling takes memory too. The caches are warm now, so a second run shows what the command itself takes.
        """
        again = by_rank(self._measured(self._run_variant(COMPILED), None))
        now = by_rank(state.measurements[COMPILED])
        ranks = [dataclasses.replace(first, memory=warm.memory) for first, warm in zip(now, again, strict=False)]
        ranks += now[len(ranks) :]  # the second run may have had fewer ranks
        return dataclasses.replace(state, measurements=state.measurements | {COMPILED: of_ranks(ranks)})

    def result(self, state: CaseState) -> CaseResult:
        """Do the runs, and return the case's result. `state` says whether the base revision has the command."""
        try:
            run = self._compiled()
            self.inputs = inputs_of(run)
            state = self._with_the_change(state, run)
            if self._case_config.pairing == "against" and state.base == "present":
                state = self._with_the_base(state)
            result = conclusion.judged(self._case_config, state)[0]
            if any(figure.check == "memory" and figure.status == "worse" for figure in result.figures):
                result = conclusion.judged(self._case_config, self._with_warm_memory(state))[0]
        except _RunError as error:
            return conclusion.unmeasured(self._case_config, state, error.failed)
        return result
