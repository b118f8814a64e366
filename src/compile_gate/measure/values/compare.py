"""Measuring how the recordings of the builds differ, pass by pass. What is rounding is for the judge to say."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from compile_gate.measure.values import closeness, randomness, training
from compile_gate.measure.values.recording import END, Key, Leaf, Recording, file_of, load, same
from compile_gate.records.protocol import Compare, Tolerance
from compile_gate.records.values import Comparison, Difference, Place, Tally, WrongElements, rtol_of
from compile_gate.records.variants import Variant

# A gradient that is zero in exact arithmetic holds noise in proportion to the other gradients.
_SHARE_OF_GRADIENTS = 0.01
_FORM_LENGTH = 80


def _value(recording: Recording, pass_index: int, key: Key, other: Recording) -> Leaf | None:
    """State that one build left alone still holds its initial value."""
    found = recording.passes[pass_index].get(key)
    if found is None and key in recording.watched:
        return recording.initial.get(key) or other.initial.get(key)
    return found


def _may_be_one_sided(key: Key) -> bool:
    """Whether a value that only one build has is no fault: a wrapper's own tensors, or a cache on a module."""
    if key.check == "gradients":
        return True
    return key.check == "state" and key.call == END and not key.path.partition("]")[2].startswith("[")


def _gradient_keys(recording: Recording) -> set[Key]:
    return {key for key in recording.passes[0] if key.check == "gradients"}


class _Comparer:
    def __init__(self, folder: Path, request: Compare) -> None:
        def recording(variant: Variant | None) -> Recording | None:
            return load(file_of(folder, variant)) if variant else None

        self._tolerances = request.tolerances
        self._eager_only = request.subject == request.eager
        self._eager: Recording = load(file_of(folder, request.eager))
        self._subject: Recording = self._eager if self._eager_only else load(file_of(folder, request.subject))
        self._reference, self._aligned = recording(request.reference), recording(request.aligned)
        self._draws = None if self._eager_only else randomness.Draws.load(folder, request.eager, request.subject)
        self._coarsest_rtol = rtol_of(self._eager.coarsest_dtype)
        self._unseen_gradients = self._subject.unseen_gradients | self._eager.unseen_gradients

    def _is_random(self, key: Key) -> bool:
        return self._draws is not None and (self._draws.varies(key) or self._draws.changes_shape(key))

    def _elements(self, pass_index: int, key: Key, got: Leaf, want: Leaf, least_atol: float) -> WrongElements | None:
        tolerance = self._tolerances[key.check]
        found = closeness.wrong_elements(got, want, tolerance, least_atol=least_atol)
        if found is None or found.largest_error is None or tolerance.stated:
            return found
        is_weight = (got.trained or want.trained) and key.check == "state"
        if is_weight:
            got = training.without_noise_steps(key, got, want, self._subject, self._eager)
            if (found := closeness.wrong_elements(got, want, tolerance)) is None:
                return None
        coarse = closeness.wrong_elements(got, want, tolerance, least_rtol=self._coarsest_rtol, least_atol=least_atol)
        exact = _value(self._reference, pass_index, key, self._eager) if self._reference else None
        return dataclasses.replace(
            found,
            wrong_at_coarsest_dtype=coarse.wrong if coarse else 0,
            update_rms=training.update_rms(want, self._eager.initial.get(key)) if is_weight else None,
            after_training=not is_weight and training.moved_weights(self._eager, pass_index, key),
            reference=closeness.against_reference(got, want, exact) if exact and exact.shape == want.shape else None,
        )

    def _nonfinite(self, key: Key, leaf: Leaf) -> int:
        """In the state, infinities that were there from the start are masks, and buffers may hold them freely."""
        nans, infinities = closeness.nans_and_infinities(leaf)
        if key.check != "state" or not nans + infinities:
            return nans + infinities
        first_nans, first_infinities = closeness.nans_and_infinities(self._eager.initial.get(key))
        if key in self._subject.weights:
            return nans + max(0, infinities - first_infinities)
        return max(0, nans - first_nans)

    def _differences_of(self, pass_index: int, key: Key, least_atol: float) -> Iterator[Difference]:
        got = _value(self._subject, pass_index, key, self._eager)
        want = _value(self._eager, pass_index, key, self._subject)
        place = key.place(pass_index)
        if (got is None or want is None) and _may_be_one_sided(key):
            return
        if self._draws and self._draws.changes_shape(key):
            return
        if got is None or want is None or got.form != want.form:
            forms = [leaf.form[:_FORM_LENGTH] if leaf else None for leaf in (got, want)]
            yield Difference(place=place, kind="form", compiled_form=forms[0], eager_form=forms[1])
        elif want.opaque:
            yield Difference(place=place, kind="opaque", eager_form=want.form)
        else:
            comparable = not self._is_random(key) and not same(got, want)
            if comparable and (elements := self._elements(pass_index, key, got, want, least_atol)):
                yield Difference(place=place, kind="elements", elements=elements)
            if count := self._nonfinite(key, got):
                in_eager = self._nonfinite(key, want)
                yield Difference(place=place, kind="nonfinite", compiled_nonfinite=count, eager_nonfinite=in_eager)

    def _wanted_keys(self, pass_index: int) -> list[Key]:
        keys = self._eager.passes[pass_index] | self._subject.passes[pass_index]
        hidden = {key for key in keys if key.check == "gradients" and key.call in self._unseen_gradients}
        return [key for key in keys if key.check in self._tolerances and key not in hidden]

    def _pass(self, pass_index: int) -> Iterator[Difference]:
        eager = self._eager.passes[pass_index]
        gradients = [leaf.values for key, leaf in eager.items() if key.check == "gradients" and leaf.values is not None]
        largest = max(map(closeness.scale_of, gradients), default=0.0)
        for key in self._wanted_keys(pass_index):
            is_gradient = key.check == "gradients" and key in eager
            noise = largest * _SHARE_OF_GRADIENTS * rtol_of(eager[key].label) if is_gradient else 0.0
            yield from self._differences_of(pass_index, key, noise)

    def _nans_at_start(self) -> Iterator[Difference]:
        for key, count in self._subject.nans_at_start.items():
            in_eager = self._eager.nans_at_start.get(key, 0)
            yield Difference(place=key.place(), kind="nonfinite", compiled_nonfinite=count, eager_nonfinite=in_eager)

    def _unrepeated(self) -> Iterator[Difference]:
        """Outputs that eager repeats exactly, and the compiled build does not once it is steady."""
        *_, earlier, later = self._subject.passes
        tolerance = self._tolerances.get("numerics", Tolerance())
        for key, leaf in later.items():
            if key.check != "numerics" or key not in earlier or same(leaf, earlier[key]) or self._is_random(key):
                continue
            if not all(same(self._eager.passes[0].get(key), each.get(key)) for each in self._eager.passes):
                continue
            if leaf.form != earlier[key].form or closeness.wrong_elements(
                leaf, earlier[key], tolerance, least_rtol=self._coarsest_rtol
            ):
                yield Difference(place=key.place(), kind="unrepeated")

    def _unaligned(self, aligned: Recording) -> Iterator[Difference]:
        for key, want in self._eager.passes[0].items():
            got = aligned.passes[0].get(key)
            comparable = self._is_random(key) and got is not None and got.form == want.form
            if comparable and got and (elements := closeness.wrong_elements(got, want, Tolerance())):
                yield Difference(place=key.place(), kind="aligned", elements=elements)

    def _differences(self) -> Iterator[Difference]:
        for pass_index in range(len(self._eager.passes)):
            yield from self._pass(pass_index)
        yield from self._nans_at_start()
        if not self._eager_only:
            yield from self._unrepeated()
        if self._draws:
            first, last = self._eager.passes[0], self._eager.passes[-1]
            restored = all(same(leaf, last.get(key)) for key, leaf in first.items())
            yield from self._draws.faults(self._coarsest_rtol, comparable=restored)
        if self._aligned:
            yield from self._unaligned(self._aligned)

    def _tallies(self) -> dict[str, Tally]:
        ours, theirs = self._subject.passes[0], self._eager.passes[0]
        filled = {key for key, leaf in theirs.items() if not leaf.blank and not leaf.opaque}
        keys = {key for key in self._wanted_keys(0) if key in filled and (key in ours or key.check != "gradients")}
        keys |= {key for key in self._eager.start if key in self._subject.start}  # state that stayed as it was counts
        tallies = {}
        for check in self._tolerances:
            random = [self._is_random(key) for key in keys if key.check == check]
            tallies[check] = Tally(compared=len(random) - sum(random), random=sum(random))
        return tallies | {"randomness": Tally(compared=len(filled), random=sum(map(self._is_random, filled)))}

    def _other_start(self, other: Recording | None) -> Place | None:
        theirs = other.start if other else {}
        return next((key.place() for key, mark in self._eager.start.items() if theirs.get(key, mark) != mark), None)

    def comparison(self) -> Comparison:
        eager, subject = self._eager, self._subject
        named_apart = _gradient_keys(eager) and not _gradient_keys(eager) & _gradient_keys(subject)
        return Comparison(
            tallies=self._tallies(),
            differences=tuple(self._differences()),
            refutations=(*eager.refutations, *(() if self._eager_only else subject.refutations)),
            coarsest_dtype=eager.coarsest_dtype,
            draws=self._draws.passes if self._draws else 0,
            has_reference=self._reference is not None,
            other_start=self._other_start(subject),
            reference_other_start=self._other_start(self._reference) is not None,
            outputs_picked=eager.outputs_picked,
            changed_state=sum(key.check == "state" for key in eager.passes[0]),
            unlisted_state=tuple(eager.unlisted_state),
            gradients_out_of_sight=bool(self._unseen_gradients) or eager.has_given_gradients,
            gradients_named_apart=bool(named_apart) and not subject.unseen_gradients,
        )


def compare(folder: Path, request: Compare) -> Comparison:
    return _Comparer(folder, request).comparison()
