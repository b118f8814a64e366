"""The life of a command's case: which runs it takes, and what is known after them."""

import dataclasses
from collections.abc import Callable, Mapping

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
Values = list[Mapping[str, steps.Series]]  # by rank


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

    def _compare(self, ours: Values, theirs: Values, dtype: str) -> list[Comparison]:
        return [steps.compare(*pair, dtype, self._brief.rules.numerics) for pair in zip(ours, theirs, strict=True)]

    def _beside_eager(self, run: Run, eager: Values) -> Comparison | None:
        """None if eager does not repeat itself. Compiled code draws other random numbers, unless it is told not to."""

        def differ(found: list[Comparison]) -> bool:
            return any(each.kind != "nonfinite" for rank in found for each in rank.differences)

        found = self._compare(_values(run, run.ranks), eager, _dtype(run))
        is_finite = all(
            each.elements.largest_error is not None for c in found for each in c.differences if each.elements
        )
        if differ(found) and is_finite:
            found = self._compare(_values(self._ran(ALIGNED), run.ranks), eager, _dtype(run))
            if differ(found) and differ(self._compare(_values(self._ran(EAGER), run.ranks), eager, _dtype(run))):
                return None
        return of_ranks(found)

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

    def _of_the_change(self, known: Known, run: Run) -> Known:
        eager, comparison, missing = None, None, tuple[Missing, ...]()
        try:
            eager = _values(self._ran(EAGER), run.ranks) if self._wanted else None
            if eager and "numerics" in self._wanted and (comparison := self._beside_eager(run, eager)) is None:
                reason, fix = "two eager runs print different numbers", "Seed all that the command draws from."
                eager, missing = None, tuple(Missing(check=check, reason=reason, fix=fix) for check in self._wanted)
        except GateError as error:
            lost = (Missing(check=check, reason=str(error), blind=True, users_code=True) for check in self._wanted)
            eager, missing = None, tuple(lost)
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
