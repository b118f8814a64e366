"""The life of a command's case: which runs it takes, and what is known after them."""

import dataclasses
from collections.abc import Callable

from compile_gate.engine.cases import conclusion
from compile_gate.engine.cases.brief import Brief, of_base
from compile_gate.engine.cases.knowledge import Known
from compile_gate.engine.cases.steps import Failed
from compile_gate.engine.commands import reports
from compile_gate.engine.commands.runs import Run
from compile_gate.engine.workers.process import WorkerError
from compile_gate.judge import steps
from compile_gate.records.errors import GateError
from compile_gate.records.inputs import Inputs, combined
from compile_gate.records.measurement import Measurement, Missing, by_rank, of_ranks
from compile_gate.records.protocol import Built
from compile_gate.records.results import CaseResult
from compile_gate.records.values import Comparison, rtol_of
from compile_gate.records.variants import ALIGNED, COMPILED, EAGER, Variant
from compile_gate.records.wording import quote

_OF_VALUES = ("numerics", "outputs")
_NOISY = Missing(
    check="numerics", reason="two eager runs print different numbers", fix="Seed all that the command draws from."
)
_NOT_EAGER = Missing(
    check="numerics",
    reason="the command runs code that was compiled ahead of time even when it is forced eager",
    fix='To compare an AOTInductor package with its model, declare a case with `compiler="aoti"`.',
)
Values = list[steps.Values]  # by rank
Noises = list[dict[str, steps.Noise]]  # by rank


class _RunError(Exception):
    def __init__(self, variant: Variant, error: WorkerError) -> None:
        self.failed = Failed(variant=variant, refusal=error.refusal, failure=error.failure)


def _dtype(run: Run) -> str:
    return max(["float32", *(report.coarsest_dtype for report in run.reports)], key=rtol_of)


def _values(run: Run, ranks: list[int]) -> Values:
    found: Values = [run.printed.values(run.command.values, rank) for rank in ranks]
    for name in run.command.values.keys() - {name for each in found for name in each}:
        raise GateError(f"the pattern of {quote(name)} matches nothing that the command prints")
    return found


def _differ(ranks: list[Comparison]) -> bool:
    return any(map(steps.differing_names, ranks))


def _differ_by_nan_or_inf(ranks: list[Comparison]) -> bool:
    differences = (difference for rank in ranks for difference in rank.differences)
    return any(difference.elements and difference.elements.largest_error is None for difference in differences)


def inputs_of(run: Run) -> Inputs:
    return combined([Inputs(unseen=("it is a command",)), *filter(None, (each.inputs for each in run.reports))])


class Plan:
    """`run` runs one variant. `doubt` says why a run of the base revision may not be the base's own work."""

    def __init__(self, brief: Brief, run: Callable[[Variant], Run], doubt: Callable[[Inputs], str]) -> None:
        self._brief, self._run, self._doubt = brief, run, doubt
        self._wanted = [check for check in _OF_VALUES if check in brief.measured]
        self.inputs: Inputs | None = None

    def _ran(self, variant: Variant) -> Run:
        try:
            return self._run(variant)
        except WorkerError as error:
            raise _RunError(variant, error) from None

    def _compiled(self) -> Run:
        """If it fails, compiling is at fault only if it runs eagerly."""
        try:
            return self._ran(COMPILED)
        except _RunError as error:
            if error.failed.refusal.kind == "raised":
                self._ran(EAGER)
            raise

    def _compare(self, ours: Values, theirs: Values, dtype: str, noise: Noises | None = None) -> list[Comparison]:
        ranks = zip(ours, theirs, noise or [{}] * len(ours), strict=True)
        return [steps.compare(own, eager, dtype, self._brief.rules.numerics, allowed) for own, eager, allowed in ranks]

    def _beside_eager(self, run: Run, eager: Values) -> tuple[list[Comparison], bool]:
        """Return each rank's comparison, and whether a second eager run printed other numbers than the first."""
        compiled, dtype = _values(run, run.ranks), _dtype(run)
        found = self._compare(compiled, eager, dtype)
        if not _differ(found) or _differ_by_nan_or_inf(found):
            return found, False
        # Compiled code draws other random numbers than eager, unless it is told not to.
        aligned = _values(self._ran(ALIGNED), run.ranks)
        found, is_noisy = self._compare(aligned, eager, dtype), False
        noise: Noises = [{} for _ in eager]
        if _differ(found):
            both_runs = zip(eager, _values(self._ran(EAGER), run.ranks), strict=True)
            noise = [steps.noise_of_eager(*pair, dtype, self._brief.rules.numerics) for pair in both_runs]
            found, is_noisy = self._compare(aligned, eager, dtype, noise), any(noise)
        if _differ(found):
            return found, is_noisy
        # The aligned run is right, but it is other code than the user runs.
        noise = [steps.noise_of_other_draws(*rank) for rank in zip(compiled, eager, noise, strict=True)]
        return self._compare(compiled, eager, dtype, noise), is_noisy

    def _measured(self, run: Run, eager: Values | None, missing: tuple[Missing, ...] = ()) -> Measurement:
        spec, ranks = dataclasses.replace(self._brief.spec, command=run.command), []
        for index, rank in enumerate(run.ranks):
            own = [each.measurement for each in run.reports if each.rank == rank]
            definition, printed = spec.definition(None), eager[index] if eager else None
            if eager and not printed:  # another rank prints them
                del definition["values"]
            outputs = steps.outputs(printed, _dtype(run)) if printed else None
            now = reports.joined(own, self._brief.environment)
            ranks.append(dataclasses.replace(now, definition=definition, outputs=outputs, missing=missing))
        return of_ranks(ranks)

    def _with_eager(self, run: Run) -> tuple[Values | None, Comparison | None, tuple[Missing, ...]]:
        """Return eager's numbers, the comparison with them, and what could not be measured."""
        eager_run = self._ran(EAGER)
        eager = _values(eager_run, run.ranks)
        if "numerics" not in self._wanted:
            return eager, None, ()
        found, is_noisy = self._beside_eager(run, eager)
        # Without a true and repeatable eager run, a difference still fails, but agreement proves nothing.
        missing = []
        if is_noisy and not _differ(found):
            missing.append(_NOISY)
        if eager_run.ignored_the_stance and not _differ(found):
            missing.append(_NOT_EAGER)
        comparison = None
        if not missing or any(rank.differences for rank in found):
            comparison = of_ranks(found)
        if is_noisy and "outputs" in self._wanted:
            return None, comparison, (*missing, dataclasses.replace(_NOISY, check="outputs"))
        return eager, comparison, tuple(missing)

    def _of_the_change(self, known: Known, run: Run) -> Known:
        eager, comparison, missing = None, None, tuple[Missing, ...]()
        try:
            if self._wanted:
                eager, comparison, missing = self._with_eager(run)
        except GateError as error:
            lost = (Missing(check=check, reason=str(error), blind=True, users_code=True) for check in self._wanted)
            missing = tuple(lost)
        counted = {COMPILED: self._measured(run, eager, missing)}
        return dataclasses.replace(
            known, comparison=comparison, counted=counted, built={COMPILED: Built(packages=run.packages)}
        )

    def _with_the_base(self, known: Known) -> Known:
        try:
            run = self._ran(base := of_base(COMPILED))
            has_values = "outputs" in self._wanted and run.command.values
            eager = _values(self._ran(of_base(EAGER)), run.ranks) if has_values else None
        except _RunError as error:
            if error.failed.refusal.kind != "raised":
                raise
            return dataclasses.replace(known, base="absent", base_problem=error.failed.refusal.message)
        except GateError:
            eager = None
        return dataclasses.replace(
            known,
            counted=known.counted | {base: self._measured(run, eager)},
            built=known.built | {base: Built()},
            base_doubt=self._doubt(inputs_of(run)),
        )

    def _with_warm_memory(self, known: Known) -> Known:
        """Compiling takes memory too. The caches are warm now, so a second run shows what the command itself takes."""
        again, now = by_rank(self._measured(self._ran(COMPILED), None)), by_rank(known.counted[COMPILED])
        ranks = [dataclasses.replace(ours, memory=warm.memory) for ours, warm in zip(now, again, strict=False)]
        return dataclasses.replace(known, counted=known.counted | {COMPILED: of_ranks([*ranks, *now[len(ranks) :]])})

    def result(self, known: Known) -> CaseResult:
        """`known` says whether the base revision has the command."""
        try:
            run = self._compiled()
            self.inputs = inputs_of(run)
            known = self._of_the_change(known, run)
            if self._brief.pairing == "against" and known.base == "present":
                known = self._with_the_base(known)
            result = conclusion.judged(self._brief, known)[0]
            if any(figure.check == "memory" and figure.status == "worse" for figure in result.figures):
                result = conclusion.judged(self._brief, self._with_warm_memory(known))[0]
        except _RunError as error:
            return conclusion.unmeasured(self._brief, known, error.failed)
        return result
