"""Measures how the recordings of the builds differ, pass by pass. The checks decide later what is rounding."""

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
# Noise in a gradient can reverse an optimizer step, but cannot make it many times longer than all other weights' steps.
_NOISE_STEPS = 10


def _may_be_one_sided(key: Key) -> bool:
    """Whether it is harmless for only one build to have this value, as for a wrapper's tensors or a module's cache."""
    if key.check == "gradients":
        return True
    return key.check == "state" and key.call == END and not key.path.partition("]")[2].startswith("[")


def _is_mask(leaf: Leaf) -> bool:
    """Whether the value holds negative infinity, and no other non-finite number."""
    return not leaf.traits.nans and leaf.traits.infinities == leaf.traits.negative_infinities > 0


def _gradient_keys(recording: Recording) -> set[Key]:
    return {key for key in recording.passes[0] if key.check == "gradients"}


class _Comparer:
    """Loads the recordings that one request names, and compares them."""

    def __init__(self, folder: Path, request: Compare, device: torch.device) -> None:
        def recording(variant: Variant | None) -> Recording | None:
            return load(file_of(folder, variant)) if variant else None

        self._tolerances = request.tolerances
        self._device = device
        self._eager_only = request.subject == request.eager
        self._eager: Recording = load(file_of(folder, request.eager))
        self._subject = self._eager
        if not self._eager_only:
            self._subject = load(file_of(folder, request.subject))
        self._reference = recording(request.reference)
        self._aligned = recording(request.aligned)
        self._perturbed = recording(request.perturbed)
        self._draws: randomness.Draws | None = None
        if not self._eager_only:
            self._draws = randomness.Draws.load(folder, request.eager, request.subject)
        self._coarsest_rtol = rtol_of(self._eager.coarsest_dtype)
        self._measured: set[object] = set()
        self._unseen_gradients = self._subject.unseen_gradients | self._eager.unseen_gradients

    def _is_random(self, key: Key) -> bool:
        return self._draws is not None and (self._draws.varies(key) or self._draws.changes_shape(key))

    def _value(self, recording: Recording, pass_index: int, key: Key) -> Leaf | None:
        """Return a value as it was in one pass, or None if the recording lacks it.

        State that a build did not change still holds its initial value. A reference may have made only one pass, so a
        recording's last pass stands for any later one.
        """
        found = recording.passes[min(pass_index, len(recording.passes) - 1)].get(key)
        if found is None and key in recording.watched:
            for candidate in (recording, self._eager, self._subject):
                if key in candidate.initial:
                    return candidate.initial[key]
        return found

    def _gradients_of(self, key: Key, weight: Leaf) -> list[Leaf]:
        """Return the distinct gradients that both builds have for a weight, alternating compiled and eager."""
        keys = [Key("gradients", call, f"{key.path}.grad") for call in self._eager.calls]
        distinct = {}
        for compiled, eager in zip(self._subject.passes, self._eager.passes, strict=True):
            for gradient_key in keys:
                got, want = compiled.get(gradient_key), eager.get(gradient_key)
                if got and want and got.shape == want.shape == weight.shape:
                    distinct[got.digest, want.digest] = (got, want)
        return [leaf for pair in distinct.values() for leaf in pair]

    @functools.cached_property
    def _largest_step(self) -> float:
        """The most that noise in its gradient can move an element of a weight."""
        moves = []
        for values in self._eager.passes:
            for key, leaf in values.items():
                if leaf.trained:
                    moves.append(closeness.distance_rms(leaf, self._eager.initial.get(key), self._device))
        return _NOISE_STEPS * max(filter(None, moves), default=math.inf)

    def _perturbed_pairs(self, key: Key) -> list[tuple[Leaf, Leaf]]:
        """Pair the value in each pass with perturbed rounding with eager's value in the same pass."""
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
        """Return the elements of `got` that are beyond the tolerance, with figures for the checks, or None."""
        tolerance = self._tolerances[key.check]
        is_weight = (got.trained or want.trained) and key.check == "state"
        exact = None
        if self._reference and not tolerance.stated:
            exact = self._value(self._reference, pass_index, key)
        # After a training step, each build computes with slightly different weights.
        after_training = not is_weight and self._eager.trains[pass_index] and (pass_index > 0 or key.call != 0)
        exact_digest = exact.digest if exact else None
        seen = (key, got.digest, want.digest, exact_digest)
        if seen in self._measured:
            return None  # the same values were already measured in an earlier pass
        self._measured.add(seen)
        if exact and (not exact.stored or exact.shape != want.shape):
            exact = None
        gradients = []
        if is_weight and not tolerance.stated:
            gradients = self._gradients_of(key, want)
        found = closeness.wrong_elements(
            got,
            want,
            tolerance,
            self._device,
            coarsest_rtol=self._coarsest_rtol,
            least_atol=least_atol,
            exact=exact,
            gradients=gradients,
            largest_step=self._largest_step if is_weight else math.inf,
        )
        if found is None:
            return None
        update_rms = None
        if is_weight:
            update_rms = closeness.distance_rms(want, self._eager.initial.get(key), self._device)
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
        """Return the wrong elements, if they are wrong even at the tolerance of the workload's coarsest dtype.

        This is for values that have no reference to be compared with.
        """
        found = closeness.wrong_elements(
            got, want, tolerance, self._device, coarsest_rtol=self._coarsest_rtol, least_atol=least_atol
        )
        if found and (found.wrong_at_coarsest_dtype or found.largest_error is None):
            return found
        return None

    def _nonfinite(self, key: Key, leaf: Leaf) -> int:
        """Count the NaNs and infinities of a value that may be a fault.

        In the state, infinities that were there from the start are masks, and buffers may hold any number of them.
        """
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
            if not self._is_random(key) and not same(got, want):
                elements = self._elements(pass_index, key, got, want, least_atol)
                if elements:
                    yield Difference(place=place, kind="elements", elements=elements)
            count = self._nonfinite(key, got)
            if count:
                in_eager = self._nonfinite(key, want)
                is_masked = key.check == "numerics" and _is_mask(got) and _is_mask(want)
                kind: DifferenceKind = "masked" if is_masked else "nonfinite"
                yield Difference(place=place, kind=kind, compiled_nonfinite=count, eager_nonfinite=in_eager)

    def _wanted_keys(self, pass_index: int) -> list[Key]:
        """Return the keys of the values to compare in a pass, without gradients that could not be observed."""
        keys = self._eager.passes[pass_index] | self._subject.passes[pass_index]
        hidden = {key for key in keys if key.check == "gradients" and key.call in self._unseen_gradients}
        return [key for key in keys if key.check in self._tolerances and key not in hidden]

    def _noise_in_gradients(self, pass_index: int) -> dict[Key, float]:
        """Return, for each gradient, the absolute error that rounding noise alone may cause."""
        eager = {key: leaf for key, leaf in self._eager.passes[pass_index].items() if key.check == "gradients"}
        noise = closeness.noise_among(eager.values())
        return {key: noise * rtol_of(leaf.label) for key, leaf in eager.items()}

    def _pass(self, pass_index: int) -> Iterator[Difference]:
        """Yield the differences in the values of one pass."""
        noise = self._noise_in_gradients(pass_index)
        for key in self._wanted_keys(pass_index):
            yield from self._differences_of(pass_index, key, noise.get(key, 0.0))

    def _nans_at_start(self) -> Iterator[Difference]:
        for key, count in self._subject.nans_at_start.items():
            in_eager = self._eager.nans_at_start.get(key, 0)
            yield Difference(place=key.place(), kind="nonfinite", compiled_nonfinite=count, eager_nonfinite=in_eager)

    def _unrepeated(self) -> Iterator[Difference]:
        """Yield the outputs that eager repeats exactly, but that differ between the last two compiled passes."""
        *_, earlier, later = self._subject.passes
        tolerance = self._tolerances.get("numerics", Tolerance())
        for key, leaf in later.items():
            if key.check != "numerics" or key not in earlier or same(leaf, earlier[key]) or self._is_random(key):
                continue
            if not all(same(self._eager.passes[0].get(key), values.get(key)) for values in self._eager.passes):
                continue
            if leaf.form != earlier[key].form or self._beyond_rounding(leaf, earlier[key], tolerance):
                yield Difference(place=key.place(), kind="unrepeated")

    def _frozen(self) -> Iterator[Difference]:
        """Yield the outputs that differ in each of eager's seeded passes, but are the same in all compiled passes.

        The gate's seed does not reach a private generator, so this is how frozen noise from such a generator shows.
        """
        for key, leaf in self._subject.passes[0].items():
            if key.check != "numerics" or self._is_random(key):
                continue
            in_eager = [values[key] for values in self._eager.passes if key in values and values[key].form == leaf.form]
            if len(in_eager) < _PASSES_TO_VARY:
                continue
            if not all(same(leaf, values.get(key)) for values in self._subject.passes):
                continue
            pairs = itertools.combinations(in_eager, 2)
            if all(
                not same(first, second) and self._beyond_rounding(first, second, Tolerance()) for first, second in pairs
            ):
                yield Difference(place=key.place(), kind="frozen")

    def _unaligned(self, aligned: Recording) -> Iterator[Difference]:
        """Yield the random values that differ from eager's in the build whose random numbers are aligned to eager's.

        Trained weights are left out: their gradients are compared, and an optimizer magnifies the noise in those.
        """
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
        """Yield the finite-difference results of each group of gradients that both builds tried."""
        for group, trials in self._subject.slopes.items():
            in_eager = self._eager.slopes.get(group)
            if in_eager:
                found = Slopes(tensors=len(group), compiled=tuple(trials), eager=tuple(in_eager))
                yield Difference(place=group[0].place(), kind="slope", slopes=found)

    def _sloped(self) -> int:
        """Count the gradients that finite differences can check, which are those for which eager passed."""
        tolerance = slope_tolerance(self._eager.coarsest_dtype)
        count = 0
        for difference in self._slopes():
            slopes = difference.slopes
            if slopes and all(abs(trial.ratio - 1) <= tolerance for trial in slopes.eager):
                count += slopes.tensors
        return count

    def _differences(self) -> Iterator[Difference]:
        for pass_index in range(len(self._eager.passes)):
            yield from self._pass(pass_index)
        yield from self._nans_at_start()
        if not self._eager_only:
            yield from self._unrepeated()
            yield from self._frozen()
            yield from self._slopes()
            yield from effects.differences(self._subject.effects, self._eager.effects, self._draws is not None)
            for index, (compiled, eager) in enumerate(zip(self._subject.layouts, self._eager.layouts, strict=True)):
                yield from layout.differences(compiled, eager, index)
        if self._draws:
            yield from self._draws.faults(self._coarsest_rtol, comparable=self._eager.repeats)
        if self._aligned:
            yield from self._unaligned(self._aligned)

    def _tallies(self) -> dict[str, Tally]:
        """Count the values that each check had to compare in the first pass."""
        compiled, eager = self._subject.passes[0], self._eager.passes[0]
        filled = {key for key, leaf in eager.items() if not leaf.blank and not leaf.opaque}
        keys = {key for key in self._wanted_keys(0) if key in filled and (key in compiled or key.check != "gradients")}
        keys |= {key for key in self._eager.start if key in self._subject.start}  # state that stayed as it was counts
        tallies = {}
        for check in self._tolerances:
            random = [self._is_random(key) for key in keys if key.check == check]
            compared = len(random) - sum(random)
            if check == "state":
                compared += len(self._eager.effects.passes[0])  # the Python values that the pass changed
            sloped = self._sloped() if check == "gradients" else 0
            tallies[check] = Tally(compared=compared, random=sum(random), sloped=sloped)
        tallies["layout"] = Tally(compared=len(self._eager.layouts[0].keys() & self._subject.layouts[0].keys()))
        return tallies | {"randomness": Tally(compared=len(filled), random=sum(map(self._is_random, filled)))}

    def _other_start(self, other: Recording | None) -> Place | None:
        """Return the first tensor whose initial value in `other` differs from eager's, or None."""
        if not other:
            return None
        for key, digest in self._eager.start.items():
            if key in other.start and other.start[key] != digest:
                return key.place()
        return None

    def comparison(self) -> Comparison:
        eager, subject = self._eager, self._subject
        eager_gradients = _gradient_keys(eager)
        named_apart = bool(eager_gradients) and eager_gradients.isdisjoint(_gradient_keys(subject))
        verify_failures = list(eager.refutations)
        if not self._eager_only:
            verify_failures += subject.refutations
        return Comparison(
            tallies=self._tallies(),
            differences=tuple(self._differences()),
            refutations=tuple(verify_failures),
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
            gradients_named_apart=named_apart and not subject.unseen_gradients,
        )


def compare(folder: Path, request: Compare, device: torch.device) -> Comparison:
    """Compare the recordings in `folder` of the variants that `request` names."""
    with tensors.unobserved():
        return _Comparer(folder, request, device).comparison()
