"""Measuring how the recordings of the builds differ, pass by pass. What is rounding is for the judge to say."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from compile_gate.schema.protocol import Compare, Tolerance
from compile_gate.schema.values import (
    Comparison,
    Difference,
    DifferenceKind,
    Place,
    Slopes,
    Tally,
    WrongElements,
    rtol_of,
    slope_tolerance,
)
from compile_gate.schema.variants import Variant
from compile_gate.torch_compat import tensors
from compile_gate.worker.values import closeness, effects, layout, randomness
from compile_gate.worker.values.keys import END, Key
from compile_gate.worker.values.recording import Leaf, Recording, file_of, load, same

_FORM_LENGTH = 80
_PASSES_TO_VARY = 3  # the first pass alone may differ from the others, as when it fills a cache
# Noise in a gradient can turn a step around, but cannot make it many times longer than those of all other weights.
_NOISE_STEPS = 10


def _may_be_one_sided(key: Key) -> bool:
    """Whether a value that only one build has is no fault: a wrapper's own tensors, or a cache on a module."""
    if key.check == "gradients":
        return True
    return key.check == "state" and key.call == END and not key.path.partition("]")[2].startswith("[")


def _is_mask(leaf: Leaf) -> bool:
    """Whether it holds negative infinity, and nothing else that is not finite."""
    return not leaf.traits.nans and leaf.traits.infinities == leaf.traits.negative_infinities > 0


def _gradient_keys(recording: Recording) -> set[Key]:
    return {key for key in recording.passes[0] if key.check == "gradients"}


class _Comparer:
    def __init__(self, folder: Path, request: Compare, device: torch.device) -> None:
        def recording(variant: Variant | None) -> Recording | None:
            return load(file_of(folder, variant)) if variant else None

        self._tolerances, self._device = request.tolerances, device
        self._eager_only = request.subject == request.eager
        self._eager: Recording = load(file_of(folder, request.eager))
        self._subject: Recording = self._eager if self._eager_only else load(file_of(folder, request.subject))
        self._reference, self._aligned = recording(request.reference), recording(request.aligned)
        self._perturbed = recording(request.perturbed)
        self._draws = None if self._eager_only else randomness.Draws.load(folder, request.eager, request.subject)
        self._coarsest_rtol = rtol_of(self._eager.coarsest_dtype)
        self._measured: set[object] = set()
        self._unseen_gradients = self._subject.unseen_gradients | self._eager.unseen_gradients

    def _is_random(self, key: Key) -> bool:
        return self._draws is not None and (self._draws.varies(key) or self._draws.changes_shape(key))

    def _value(self, recording: Recording, pass_index: int, key: Key) -> Leaf | None:
        """State that a build left alone still holds its initial value. A reference may have made only one pass."""
        found = recording.passes[min(pass_index, len(recording.passes) - 1)].get(key)
        if found is None and key in recording.watched:
            return recording.initial.get(key) or self._eager.initial.get(key) or self._subject.initial.get(key)
        return found

    def _gradients_of(self, key: Key, weight: Leaf) -> list[Leaf]:
        """All that both builds have for a weight, the compiled one and the eager one by turns."""
        keys = [Key("gradients", call, f"{key.path}.grad") for call in self._eager.calls]
        passes = zip(self._subject.passes, self._eager.passes, strict=True)
        pairs = (
            (ours[each], theirs[each]) for ours, theirs in passes for each in keys if each in ours and each in theirs
        )
        distinct = {(a.digest, b.digest): (a, b) for a, b in pairs if a.shape == b.shape == weight.shape}
        return [leaf for pair in distinct.values() for leaf in pair]

    @functools.cached_property
    def _largest_step(self) -> float:
        """The most that noise in its gradient can move an element of a weight."""
        weights = [(key, leaf) for values in self._eager.passes for key, leaf in values.items() if leaf.trained]
        moves = (closeness.distance_rms(leaf, self._eager.initial.get(key), self._device) for key, leaf in weights)
        return _NOISE_STEPS * max(filter(None, moves), default=math.inf)

    def _perturbed_pairs(self, key: Key) -> list[tuple[Leaf, Leaf]]:
        """The value in each pass with perturbed rounding, beside eager's value in the same pass."""
        if self._perturbed is None or self._other_start(self._perturbed):
            return []
        in_eager = [self._value(self._eager, index, key) for index in range(len(self._eager.passes))]
        if same(in_eager[-1], in_eager[-2]):  # eager has settled, so its last pass stands for any later one
            in_eager += in_eager[-1:] * len(self._perturbed.passes)
        pairs = []
        for values, want in zip(self._perturbed.passes, in_eager, strict=False):
            got = values.get(key)
            if got and want and got.stored and want.stored and got.form == want.form:
                pairs.append((got, want))
        return pairs

    def _elements(self, pass_index: int, key: Key, got: Leaf, want: Leaf, least_atol: float) -> WrongElements | None:
        tolerance = self._tolerances[key.check]
        is_weight = (got.trained or want.trained) and key.check == "state"
        exact = self._value(self._reference, pass_index, key) if self._reference and not tolerance.stated else None
        # After a training step, each build computes with slightly different weights.
        after_training = not is_weight and self._eager.trains[pass_index] and (pass_index > 0 or key.call != 0)
        if (seen := (key, got.digest, want.digest, exact and exact.digest)) in self._measured:
            return None  # an earlier pass had the same values, and stands for this one
        self._measured.add(seen)
        found = closeness.wrong_elements(
            got,
            want,
            tolerance,
            self._device,
            coarsest_rtol=self._coarsest_rtol,
            least_atol=least_atol,
            exact=exact if exact and exact.stored and exact.shape == want.shape else None,
            gradients=self._gradients_of(key, want) if is_weight and not tolerance.stated else (),
            largest_step=self._largest_step if is_weight else math.inf,
        )
        if found is None:
            return None
        update_rms = closeness.distance_rms(want, self._eager.initial.get(key), self._device) if is_weight else None
        return dataclasses.replace(
            found,
            update_rms=update_rms,
            after_training=after_training,
            of_an_optimizer=key in self._eager.weights,
            perturbed_deviation=closeness.largest_deviation(self._perturbed_pairs(key), self._device),
        )

    def _beyond_rounding(
        self, got: Leaf, want: Leaf, tolerance: Tolerance, least_atol: float = 0.0
    ) -> WrongElements | None:
        """For values that no reference can arbitrate."""
        found = closeness.wrong_elements(
            got, want, tolerance, self._device, coarsest_rtol=self._coarsest_rtol, least_atol=least_atol
        )
        return found if found and (found.wrong_at_coarsest_dtype or found.largest_error is None) else None

    def _nonfinite(self, key: Key, leaf: Leaf) -> int:
        """In the state, infinities that were there from the start are masks, and buffers may hold them freely."""
        nans, infinities = leaf.traits.nans, leaf.traits.infinities
        if key.check != "state" or not nans + infinities:
            return nans + infinities
        first = self._eager.initial.get(key, Leaf("")).traits
        if key in self._subject.weights:
            return nans + max(0, infinities - first.infinities)
        return max(0, nans - first.nans)

    def _differences_of(self, pass_index: int, key: Key, least_atol: float) -> Iterator[Difference]:
        got = self._value(self._subject, pass_index, key)
        want = self._value(self._eager, pass_index, key)
        place = key.place(pass_index)
        if want is None and key in self._eager.start and key in self._subject.start:
            yield Difference(place=place, kind="written")
            return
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
                kind: DifferenceKind = (
                    "masked" if key.check == "numerics" and _is_mask(got) and _is_mask(want) else "nonfinite"
                )
                yield Difference(place=place, kind=kind, compiled_nonfinite=count, eager_nonfinite=in_eager)

    def _wanted_keys(self, pass_index: int) -> list[Key]:
        keys = self._eager.passes[pass_index] | self._subject.passes[pass_index]
        hidden = {key for key in keys if key.check == "gradients" and key.call in self._unseen_gradients}
        return [key for key in keys if key.check in self._tolerances and key not in hidden]

    def _noise_in_gradients(self, pass_index: int) -> dict[Key, float]:
        eager = {key: leaf for key, leaf in self._eager.passes[pass_index].items() if key.check == "gradients"}
        noise = closeness.noise_among(eager.values())
        return {key: noise * rtol_of(leaf.label) for key, leaf in eager.items()}

    def _pass(self, pass_index: int) -> Iterator[Difference]:
        noise = self._noise_in_gradients(pass_index)
        for key in self._wanted_keys(pass_index):
            yield from self._differences_of(pass_index, key, noise.get(key, 0.0))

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
            if leaf.form != earlier[key].form or self._beyond_rounding(leaf, earlier[key], tolerance):
                yield Difference(place=key.place(), kind="unrepeated")

    def _frozen(self) -> Iterator[Difference]:
        """Outputs that are new in each of eager's seeded passes, and the same in all of the compiled build's.

        The gate's seed does not reach a private generator, so this is how noise from one shows that it was frozen.
        """
        for key, leaf in self._subject.passes[0].items():
            if key.check != "numerics" or self._is_random(key):
                continue
            theirs = [each[key] for each in self._eager.passes if key in each and each[key].form == leaf.form]
            if len(theirs) < _PASSES_TO_VARY or not all(same(leaf, each.get(key)) for each in self._subject.passes):
                continue
            pairs = itertools.combinations(theirs, 2)
            if all(not same(a, b) and self._beyond_rounding(a, b, Tolerance()) for a, b in pairs):
                yield Difference(place=key.place(), kind="frozen")

    def _unaligned(self, aligned: Recording) -> Iterator[Difference]:
        """Trained weights are left out. Their gradients are compared, and an optimizer magnifies the noise in them."""
        noise = self._noise_in_gradients(0)
        for key, want in self._eager.passes[0].items():
            got = aligned.passes[0].get(key)
            if got is None or got.form != want.form or same(got, want) or not self._is_random(key):
                continue
            if key.check == "state" and key in self._eager.weights and noise:
                continue
            elements = self._beyond_rounding(got, want, Tolerance(), noise.get(key, 0.0))
            room = self._draws.room_for_rounding(key) if self._draws else 0.0
            if elements:
                is_bias = elements.largest_error is not None and elements.error_rms < room
                elements = dataclasses.replace(
                    elements, is_eagers_bias=is_bias, of_an_optimizer=key in self._eager.weights
                )
                yield Difference(place=key.place(), kind="aligned", elements=elements)

    def _slopes(self) -> Iterator[Difference]:
        for group, trials in self._subject.slopes.items():
            if in_eager := self._eager.slopes.get(group):
                found = Slopes(tensors=len(group), compiled=tuple(trials), eager=tuple(in_eager))
                yield Difference(place=group[0].place(), kind="slope", slopes=found)

    def _sloped(self) -> int:
        """How many gradients the slopes could judge, since eager's agreed with theirs."""
        tolerance = slope_tolerance(self._eager.coarsest_dtype)
        tried = (difference.slopes for difference in self._slopes() if difference.slopes)
        return sum(each.tensors for each in tried if all(abs(trial.ratio - 1) <= tolerance for trial in each.eager))

    def _differences(self) -> Iterator[Difference]:
        for pass_index in range(len(self._eager.passes)):
            yield from self._pass(pass_index)
        yield from self._nans_at_start()
        if not self._eager_only:
            yield from self._unrepeated()
            yield from self._frozen()
            yield from self._slopes()
            yield from effects.differences(self._subject.effects, self._eager.effects, self._draws is not None)
            for index, (ours, theirs) in enumerate(zip(self._subject.layouts, self._eager.layouts, strict=True)):
                yield from layout.differences(ours, theirs, index)
        if self._draws:
            yield from self._draws.faults(self._coarsest_rtol, comparable=self._eager.repeats)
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
            python_values = len(self._eager.effects.passes[0]) if check == "state" else 0
            compared, sloped = len(random) - sum(random) + python_values, self._sloped() if check == "gradients" else 0
            tallies[check] = Tally(compared=compared, random=sum(random), sloped=sloped)
        tallies["layout"] = Tally(compared=len(self._eager.layouts[0].keys() & self._subject.layouts[0].keys()))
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
            tf32_when_compiled=subject.tf32 and not eager.tf32,
            draws=self._draws.passes if self._draws else 0,
            reference_dtype=self._reference.widened_to if self._reference else "",
            other_start=self._other_start(subject),
            reference_other_start=self._other_start(self._reference) is not None,
            outputs_picked=eager.outputs_picked,
            changed_state=sum(key.check == "state" for key in eager.passes[0]),
            unlisted_state=tuple(eager.unlisted_state),
            gradients_out_of_sight=bool(self._unseen_gradients) or eager.has_given_gradients,
            gradients_named_apart=bool(named_apart) and not subject.unseen_gradients,
        )


def compare(folder: Path, request: Compare, device: torch.device) -> Comparison:
    with tensors.unobserved():
        return _Comparer(folder, request, device).comparison()
