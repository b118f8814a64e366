"""Tries a case's variations in its live builds, and picks the suspects, which fresh builds then check in full.

A variation is a suspect if its error against eager is clearly larger than its declared call's, or if only the compiled
code raises. Being a suspect never fails a case by itself.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from compile_gate.checks.shared import variation_distances
from compile_gate.engine.cases import steps
from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.values import Comparison, Place
from compile_gate.schema.variations import CHANGES_WEIGHTS, Variation
from compile_gate.system import debug_log

# A call is repeated this often to see whether its bits change. Atomic adds sometimes run in the same order by chance.
_REPEATS = 8
_MAX_SHRINKING_STEPS = 16
# With other weights or numbers a loop may never converge, so a variation does not get the case's whole timeout.
_LEAST_TIMEOUT_S, _TIMEOUT_PASSES = 60.0, 100

# These kinds are tried only if the eager and the compiled build have the same models.
_NEED_SAME_MODELS = (*CHANGES_WEIGHTS, "train", "eval", "grad")

Outcome = Literal["agrees", "differs", "raises", "refused", "dropped"]


class _WorkerLost(Exception):
    """A worker died or hung, so the screening cannot go on.

    `outcome` is what that shows of the variation that it was running, or None if it shows nothing.
    """

    def __init__(self, error: WorkerError, outcome: Outcome | None = None) -> None:
        self.reason = error.worker_failure.message
        self.outcome = outcome


@dataclass(frozen=True)
class _DeclaredCall:
    """How a call behaves when nothing is varied."""

    variation: Variation
    eager: protocol.VariationRun
    comparison: Comparison
    unsteady: frozenset[Place]  # the values that are random, or depend on state that is not put back


def _digests(run: protocol.VariationRun) -> dict[Place, str]:
    return {value.place: value.digest for value in run.values}


def _not_bitwise_equal(first: protocol.VariationRun, second: protocol.VariationRun) -> list[Place]:
    """Return the values that are not equal, bit for bit, in two runs."""
    digests = _digests(second)
    return [place for place, digest in _digests(first).items() if digests.get(place) != digest]


def _nonfinite(run: protocol.VariationRun) -> set[Place]:
    return {value.place for value in run.values if not value.is_finite}


def _keeps_sizes_and_strides(variation: Variation) -> bool:
    """Whether a variation changes only the inputs' values or storage offsets, which guards do not check."""
    return variation.kind == "data" or (variation.kind == "strides" and variation.edits[0].operation == "offset")


def _halves(variation: Variation) -> Iterator[Variation]:
    """Yield the variation with each half of its parameters, or of the arguments that it edits."""
    paths = variation.parameters or tuple(dict.fromkeys(edit.path for edit in variation.edits))
    middle = len(paths) // 2
    if not middle:
        return
    for half in (paths[:middle], paths[middle:]):
        if variation.parameters:
            yield dataclasses.replace(variation, parameters=half)
        else:
            yield dataclasses.replace(variation, edits=tuple(edit for edit in variation.edits if edit.path in half))


def _with_fewer_changes(variation: Variation, is_wrong: Callable[[Variation], bool]) -> Variation:
    """Halve the changed parameters or arguments for as long as one half is still wrong."""
    for _ in range(_MAX_SHRINKING_STEPS):
        half = next(filter(is_wrong, _halves(variation)), None)
        if half is None:
            break
        variation = half
    return variation


def _with_smaller_size(variation: Variation, right_size: int, is_wrong: Callable[[Variation], bool]) -> Variation:
    """Bisect between a size that is right and the variation's larger one, and return the first that is wrong."""
    step = variation.size_step
    while variation.size - right_size >= 2 * step:
        steps_down = (variation.size - right_size) // step // 2
        middle = dataclasses.replace(variation, size=variation.size - steps_down * step)
        if is_wrong(middle):
            variation = middle
        else:
            right_size = middle.size
    return variation


class _Screen:
    """Runs the variations of one case and keeps their outcomes, which stay valid if a worker is lost."""

    def __init__(self, step: steps.TryVariationsStep, compiled: BuildGroup, eager: BuildGroup | None) -> None:
        self._step = step
        self._compiled = compiled
        self._eager = eager or compiled
        self._listed: tuple[Variation, ...] = ()
        self._to_try: list[Variation] = []
        self._declared: dict[int, _DeclaredCall] = {}
        self._outcomes: dict[Variation, Outcome] = {}
        self._differing: dict[Variation, frozenset[Place]] = {}
        self._simplest: dict[Variation, Variation] = {}
        self._fatal_size: Variation | None = None  # the larger size that ended the eager build's process
        self._unrepeated: Place | None = None
        self._reason = "its compiled calls have nothing to vary"

    def _ask(self, group: BuildGroup, request: protocol.Request, reply: Any, *, compiles: bool = False) -> Any:
        timeout_s = group.timeout_s
        if not compiles:
            timeout_s = min(timeout_s, max(_LEAST_TIMEOUT_S, _TIMEOUT_PASSES * group.recorded_pass_s))
        return group.members[0].ask(request, reply, timeout_s, "trying variations")

    def _run_eagerly(
        self, variation: Variation, side: protocol.Side = "eager", **options: Any
    ) -> protocol.VariationRun:
        """Run a variation eagerly. If that ends the eager build, the compiled build's process takes its place."""
        request = protocol.RunVariation(variation=variation, side=side, **options)
        try:
            run: protocol.VariationRun = self._ask(self._eager, request, protocol.VariationRun)
        except WorkerError as error:
            if error.kind == "gate":
                raise
            if variation.size > variation.declared_size:
                self._fatal_size = variation
            if self._eager is self._compiled:
                raise _WorkerLost(error, "dropped") from None
            self._eager = self._compiled
            return protocol.VariationRun(outcome="dropped")
        return run

    def _run_compiled(self, variation: Variation) -> protocol.VariationRun:
        """Run a variation in the compiled build, or raise `_WorkerLost` if that ends the build."""
        request = protocol.RunVariation(variation=variation, side="compiled")
        try:
            run: protocol.VariationRun = self._ask(
                self._compiled, request, protocol.VariationRun, compiles=variation.compiles
            )
        except WorkerError as error:
            if error.kind == "gate":
                raise
            if error.kind == "resources":
                raise _WorkerLost(error) from None
            eager_fails_too = self._eager is not self._compiled and self._run_eagerly(variation).outcome != "ran"
            raise _WorkerLost(error, "dropped" if eager_fails_too else "raises") from None
        return run

    def _compare(self, side: protocol.Side, tolerances: dict[str, protocol.Tolerance]) -> Comparison:
        request = protocol.CompareVariation(side=side, tolerances=tolerances)
        comparison: Comparison = self._ask(self._compiled, request, Comparison)
        return comparison

    @property
    def _default_tolerances(self) -> dict[str, protocol.Tolerance]:
        return dict.fromkeys(self._step.tolerances, protocol.Tolerance())

    def _look_for_unrepeated(
        self, declared: Variation, first: protocol.VariationRun, eager: protocol.VariationRun
    ) -> None:
        """Note a value whose bits change from run to run of the compiled call, and never in as many eager runs."""
        compiled_runs = (self._run_compiled(declared) for _ in range(_REPEATS))
        changes = (_not_bitwise_equal(first, run) for run in compiled_runs if run.outcome == "ran")
        changed = next(filter(None, changes), None)
        if not changed:
            return
        eager_runs = (self._run_eagerly(declared, "eager again") for _ in range(_REPEATS))
        if not any(_not_bitwise_equal(eager, run) for run in eager_runs):
            self._unrepeated = changed[0]

    def _run_as_declared(self, call: int) -> _DeclaredCall | None:
        """Run a call without any change, and return how it behaves, or None if it cannot serve to compare with."""
        declared = Variation(kind="declared", call=call)
        compiled = self._run_compiled(declared)
        eager = self._run_eagerly(declared)
        if compiled.outcome != "ran" or eager.outcome != "ran":
            self._reason = "its calls cannot be made again, both compiled and eagerly, as they are"
            return None
        comparison = self._compare("compiled", self._default_tolerances)
        unsteady = variation_distances.unrelated(comparison)
        if not self._step.eager_repeats:
            again = self._run_eagerly(declared, "eager again", seed=2)
            if eager.drew_random or again.outcome != "ran":
                unsteady.update(_not_bitwise_equal(eager, again))
            else:
                unsteady |= variation_distances.further_than(self._compare("eager again", self._default_tolerances))
        if self._step.may_not_repeat and not self._unrepeated:
            self._look_for_unrepeated(declared, compiled, eager)
        if not self._compared_values(eager) - unsteady:
            self._reason = "none of its values can be compared with eager's from one call, as when all are random"
            return None
        return _DeclaredCall(declared, eager, comparison, frozenset(unsteady))

    def _compared_values(self, run: protocol.VariationRun) -> set[Place]:
        return {value.place for value in run.values if value.place.check in self._step.tolerances}

    def _is_usable(self, eager: protocol.VariationRun, declared: _DeclaredCall) -> bool:
        """Whether eager ran a variation, without new NaN or new randomness, and gave a value to compare."""
        if eager.outcome != "ran" or eager.drew_random > declared.eager.drew_random:
            return False
        has_new_nan = bool(_nonfinite(eager) - _nonfinite(declared.eager))
        comparable = self._compared_values(eager) - declared.unsteady
        return bool(comparable) and not has_new_nan

    def _differing_values(self, declared: _DeclaredCall) -> frozenset[Place]:
        """Return the saved values that are further apart than the declared call's, and beyond any set tolerance."""
        comparison = self._compare("compiled", self._default_tolerances)
        places = variation_distances.further_than(comparison, declared.comparison) - declared.unsteady
        if places and self._step.tolerances != self._default_tolerances:
            places &= {difference.place for difference in self._compare("compiled", self._step.tolerances).differences}
        return frozenset(places)

    def _is_undefined(self, variation: Variation, declared: _DeclaredCall) -> bool:
        """Whether the variation has no single right result, because scores tie or eager itself gives another."""
        again = self._run_eagerly(variation, "eager again", find_undefined=True)
        if again.outcome == "ran":
            comparison = self._compare("eager again", self._default_tolerances)
            if variation_distances.further_than(comparison, declared.comparison) - declared.unsteady:
                return True
        undefined = set(again.undefined)
        if undefined:
            undefined -= set(self._run_eagerly(declared.variation, "eager again", find_undefined=True).undefined)
        return bool(undefined)

    def _is_beyond_fatal_size(self, variation: Variation) -> bool:
        """Whether a size is at least as large as one that ended the eager build, so that it would end the other too.

        On a GPU, that happens to every sequence that is longer than a table of positions.
        """
        fatal = self._fatal_size
        return fatal is not None and variation.subject == fatal.subject and variation.size >= fatal.size

    def _outcome_of(self, variation: Variation) -> Outcome:
        """Try one variation.

        The compiled build usually goes first, since its guards refuse most variations at no cost. Eager goes first if
        the variation would compile, or if a size grows: eager reports an index out of range, where a kernel may crash.
        """
        if self._is_beyond_fatal_size(variation):
            return "dropped"
        declared = self._declared[variation.call]
        eager = None
        if variation.compiles or variation.size > variation.declared_size:
            eager = self._run_eagerly(variation)
            if not self._is_usable(eager, declared):
                return "dropped"
        compiled = self._run_compiled(variation)
        if compiled.outcome == "refused":
            return "refused"
        if compiled.outcome == "dropped" or not self._is_usable(eager or self._run_eagerly(variation), declared):
            return "dropped"
        if compiled.outcome == "raised":
            return "raises"
        self._differing[variation] = self._differing_values(declared)
        if not self._differing[variation]:
            return "agrees"
        return "dropped" if self._is_undefined(variation, declared) else "differs"

    def _try_in_pairs(self, variations: Sequence[Variation]) -> None:
        """Save calls by trying a change of weights and a change of inputs in the same call.

        If that call agrees with eager, both variations do. Otherwise each is left to be tried alone.
        """
        for call in self._declared:
            of_the_call = [variation for variation in variations if variation.call == call]
            of_weights = [variation for variation in of_the_call if variation.kind in CHANGES_WEIGHTS]
            of_inputs = [variation for variation in of_the_call if _keeps_sizes_and_strides(variation)]
            for weights, inputs in zip(of_weights, of_inputs, strict=False):
                try:
                    outcome = self._outcome_of(dataclasses.replace(weights, edits=inputs.edits))
                except _WorkerLost as lost:
                    if lost.outcome == "raises":
                        self._outcomes |= dict.fromkeys((weights, inputs), lost.outcome)
                    raise
                if outcome == "agrees":
                    self._outcomes |= dict.fromkeys((weights, inputs), outcome)

    def _try_each(self, variations: Iterable[Variation]) -> None:
        for variation in variations:
            try:
                self._outcomes[variation] = self._outcome_of(variation)
            except _WorkerLost as lost:
                if lost.outcome:
                    self._outcomes[variation] = lost.outcome
                raise
            finally:
                outcome = self._outcomes.get(variation, "no outcome")
                debug_log.log.debug("The variation of %s (%d): %s", variation.subject, variation.size, outcome)

    def _with_outcome(self, *outcomes: Outcome) -> tuple[Variation, ...]:
        return tuple(variation for variation, outcome in self._outcomes.items() if outcome in outcomes)

    def _first_suspects(self) -> list[Variation]:
        """Return one suspect for each subject: the first that needs no compile, and of the sizes the smallest."""
        suspects = self._with_outcome("differs", "raises")
        by_subject: dict[str, Variation] = {}
        for variation in sorted(suspects, key=lambda variation: (variation.compiles, variation.size)):
            by_subject.setdefault(variation.subject, variation)
        return list(by_subject.values())

    def _has_outcome(self, outcome: Outcome, variation: Variation) -> bool:
        return self._outcome_of(variation) == outcome

    def _shrink(self, variation: Variation) -> Variation:
        """Return the simplest form of a suspect that still has its outcome."""
        is_wrong = partial(self._has_outcome, self._outcomes[variation])
        if variation.kind != "size":
            return _with_fewer_changes(variation, is_wrong)
        tried = [other.size for other in self._outcomes if other.subject == variation.subject]
        smaller = [size for size in (*tried, variation.declared_size) if size < variation.size]
        return _with_smaller_size(variation, max(smaller, default=variation.size), is_wrong)

    def run(self) -> None:
        """Try and shrink the variations that need no compile. Then try those that do, unless their subject is wrong."""
        self._listed = self._ask(self._compiled, self._step.request, tuple[Variation, ...])
        self._to_try = [
            variation for variation in self._listed if self._step.same_models or variation.kind not in _NEED_SAME_MODELS
        ]
        for call in sorted({variation.call for variation in self._to_try}):
            declared = self._run_as_declared(call)
            if declared:
                self._declared[call] = declared
            else:
                self._to_try = [variation for variation in self._to_try if variation.call != call]
        self._try_in_pairs(self._to_try)
        self._try_each(variation for variation in self._left() if not variation.compiles)
        for suspect in self._first_suspects():
            self._simplest[suspect] = self._shrink(suspect)
        wrong_already = {suspect.subject for suspect in self._simplest}
        self._to_try = [variation for variation in self._left() if variation.subject not in wrong_already]
        self._try_each(self._to_try)

    def _left(self) -> list[Variation]:
        """Return the variations that are still to be tried."""
        return [variation for variation in self._to_try if variation not in self._outcomes]

    def _suspect(self, found: Variation) -> steps.Suspect:
        simplest = self._simplest.get(found, found)
        places = self._differing.get(found, frozenset()) | self._differing.get(simplest, frozenset())
        return steps.Suspect(found=found, simplest=simplest, raised=self._outcomes[found] == "raises", places=places)

    def result(self, *, lost_worker: str = "", problem: str = "") -> steps.Screening:
        """Return what has been shown so far. Sizes beyond one that ended eager count as dropped, and not as untried."""
        self._outcomes |= dict.fromkeys(filter(self._is_beyond_fatal_size, self._left()), "dropped")
        counts = Counter(self._outcomes.values())
        untried = tuple(self._left())
        left_out = [variation for variation in self._listed if variation not in (*self._outcomes, *untried)]
        return steps.Screening(
            ran_compiled=counts["agrees"] + counts["differs"] + counts["raises"],
            refused=counts["refused"],
            dropped=counts["dropped"],
            suspects=tuple(map(self._suspect, self._first_suspects())),
            ruled_out=self._with_outcome("agrees", "refused"),
            uncompared=(*self._with_outcome("dropped"), *left_out),
            untried=untried,
            lost_worker=lost_worker,
            unrepeated=self._unrepeated,
            reason="" if counts or untried else self._reason,
            problem=problem,
        )


def screen(step: steps.TryVariationsStep, compiled: BuildGroup, eager: BuildGroup | None) -> steps.Screening:
    """Try the variations, and return what they showed. If a worker is lost, the rest are listed as untried."""
    screening = _Screen(step, compiled, eager)
    try:
        screening.run()
    except _WorkerLost as lost:
        debug_log.note_error("trying variations")
        return screening.result(lost_worker=lost.reason)
    except WorkerError as error:
        return screening.result(problem=error.worker_failure.message)
    return screening.result()
