"""Comparing the recordings of the builds, pass by pass."""

from collections.abc import Iterator
from pathlib import Path

from compile_gate.measure.values import closeness, randomness, training
from compile_gate.measure.values.recorder import END, Key, Leaf, Recording, load, same
from compile_gate.records.measurement import Mismatch, MismatchKind
from compile_gate.records.protocol import Compare, Comparison, Tolerance
from compile_gate.records.wording import quote

_MAX_PER_KIND = 20
# A gradient that is zero in exact arithmetic holds noise in proportion to the other gradients.
_SHARE_OF_GRADIENTS = 0.01


def where(key: Key, number: int = 0) -> str:
    when = (
        "after the last call" if key.call == END else f"{'after' if key.check == 'state' else 'of'} call {key.call + 1}"
    )
    return f"{quote(key.path)} {when}" + (f" (pass {number + 1})" if number else "")


def _value(recording: Recording, number: int, key: Key, other: Recording) -> Leaf | None:
    """State that one build left alone still holds its initial value."""
    found = recording.passes[number].get(key)
    if found is None and key in recording.watched:
        return recording.initial.get(key) or other.initial.get(key)
    return found


class _Comparer:
    def __init__(self, request: Compare) -> None:
        self._request = request
        folder = Path(request.folder)
        self.eager: Recording = load(folder / "eager.pt")
        self.compiled: Recording = load(folder / "compiled.pt") or self.eager
        self._reference: Recording | None = load(folder / "reference.pt")
        self._reference_started_apart = self.different_start(self._reference) is not None
        self._aligned: Recording | None = load(folder / "aligned.pt")
        self._draws = randomness.Draws.load(folder)
        self._rtol = closeness.rtol_of(self.eager.lowest_dtype)
        self.wants_reference = False

    def _one_sided(self, key: Key) -> bool:
        """Whether a value that only one build has is no fault: a wrapper's own tensors, or a cache on a module."""
        if key.check == "gradients":
            return True
        return key.check == "state" and key.call == END and not key.path.partition("]")[2].startswith("[")

    def _numbers(self, number: int, key: Key, got: Leaf, want: Leaf, least_atol: float) -> str | None:
        tolerance = self._request.tolerances[key.check]
        found = closeness.difference(got, want, tolerance, least_atol=least_atol)
        if found is None or found.final:
            return found.message if found else None
        assert want.values is not None
        weights = (got.trained or want.trained) and key.check == "state"
        if weights:
            got = training.without_noise_steps(key, got, want, self.compiled, self.eager)
            found = closeness.difference(got, want, tolerance)
            if found is None or training.within_update(got, want, self.eager.initial.get(key), self._rtol):
                return None
        drifted = not weights and training.moved_weights(self.eager, number, key)
        exact = _value(self._reference, number, key, self.eager) if self._reference else None
        if exact and exact.values is not None and exact.values.shape == want.values.shape:
            # Builds from unrelated weights are equally far from each other. Unset memory alone does no harm.
            if self._reference_started_apart and randomness.far_apart(exact, want, self._rtol):
                return found.message
            accurate, ratio = closeness.as_accurate(got, want, exact, self.eager.lowest_dtype, drifted=drifted)
            if ratio is None:
                return f"{found.message}. In float64 the code gives something else again"
            times = f"{ratio:,.0f} times eager's" if ratio < 1000 else "over 1,000 times eager's"
            return None if accurate else f"{found.message}. Against float64 the error is {times}"
        if not self._reference and not self._request.no_reference:
            self.wants_reference = True
        elif not closeness.difference(got, want, tolerance, least_rtol=self._rtol, least_atol=least_atol):
            return None
        return found.message + (f". No float64 reference: {why}" if (why := self._request.no_reference) else "")

    def _value_pair(self, number: int, key: Key, least_atol: float) -> tuple[MismatchKind, str] | None:
        got, want = _value(self.compiled, number, key, self.eager), _value(self.eager, number, key, self.compiled)
        if (got is None or want is None) and self._one_sided(key):
            return None
        if got and want and want.opaque and got.label == want.label:
            return "opaque", f"is a {quote(want.label)}, which the gate cannot look into"
        random = self._draws.varies(key) if self._draws else False
        if self._draws and self._draws.changes_shape(key):
            return None
        if problem := closeness.structure(got, want):
            return "differs", problem
        assert got and want
        if not random and not same(got, want) and (problem := self._numbers(number, key, got, want, least_atol)):
            return "differs", problem
        if key.check != "state" and (count := closeness.nonfinite(got)):
            if closeness.nonfinite(want):
                return "nonfinite", f"holds {count:,} NaN or Inf" + (
                    ", as in eager" if self.compiled is not self.eager else ""
                )
            return "differs", f"holds {count:,} NaN or Inf where eager has none"
        return None

    def _pass(self, number: int) -> Iterator[Mismatch]:
        eager = self.eager.passes[number]
        gradients = [leaf.values for key, leaf in eager.items() if key.check == "gradients" and leaf.values is not None]
        largest = max(map(closeness.scale_of, gradients), default=0.0)
        unseen = self.compiled.unseen_gradients | self.eager.unseen_gradients
        for key in eager | self.compiled.passes[number]:
            if key.check not in self._request.tolerances or (key.check == "gradients" and key.call in unseen):
                continue
            noise = 0.0
            if key.check == "gradients" and key in eager:
                noise = largest * _SHARE_OF_GRADIENTS * closeness.rtol_of(eager[key].label)
            if found := self._value_pair(number, key, noise):
                yield Mismatch(check=key.check, kind=found[0], where=where(key, number), message=found[1])

    def _unrepeated(self) -> Iterator[Mismatch]:
        """Outputs that eager repeats exactly, and the compiled build does not once it is steady."""
        *_, earlier, later = self.compiled.passes
        tolerance = self._request.tolerances.get("numerics", Tolerance())
        for key, leaf in later.items():
            steady = all(same(self.eager.passes[0].get(key), each.get(key)) for each in self.eager.passes)
            if key.check != "numerics" or not steady or key not in earlier or same(leaf, earlier[key]):
                continue
            if self._draws and self._draws.varies(key):
                continue
            if closeness.structure(leaf, earlier[key]) or closeness.difference(
                leaf, earlier[key], tolerance, least_rtol=self._rtol
            ):
                message = "changes from one pass to the next, although eager repeats it exactly"
                yield Mismatch(check="recompiles", kind="unrepeated", where=where(key), message=message)

    def _unaligned(self, aligned: Recording) -> Iterator[Mismatch]:
        for key, want in self.eager.passes[0].items():
            got = aligned.passes[0].get(key)
            if not self._draws or not self._draws.varies(key) or got is None or closeness.structure(got, want):
                continue
            if randomness.far_apart(got, want, self._rtol) and (found := closeness.difference(got, want, Tolerance())):
                yield Mismatch(check="randomness", kind="aligned", where=where(key), message=found.message)

    def _unmatched_gradients(self) -> Iterator[Mismatch]:
        ours, theirs = ({k for k in side.passes[0] if k.check == "gradients"} for side in (self.compiled, self.eager))
        if theirs and not ours & theirs and not self.compiled.unseen_gradients:
            message = "have other names in the compiled build; list the model in `state=`"
            yield Mismatch(check="gradients", kind="opaque", where="The gradients", message=message)

    def all(self) -> Iterator[Mismatch]:
        sides = {"eager": self.eager} | ({} if self.compiled is self.eager else {"compiled": self.compiled})
        for side, recording in sides.items():
            for each in recording.refuted:
                place = f"`verify` on {each.where} of the {side} build"
                yield Mismatch(
                    check=each.check, kind=each.kind, where=place, message=each.message, location=each.location
                )
        for number in range(len(self.eager.passes)):
            yield from self._pass(number)
        yield from self._unmatched_gradients()
        if self.compiled is self.eager:
            return
        yield from self._unrepeated()
        if self._draws:
            restored = all(same(leaf, self.eager.passes[-1].get(key)) for key, leaf in self.eager.passes[0].items())
            for key, kind, message in self._draws.faults(self._rtol, comparable=restored):
                yield Mismatch(check="randomness", kind=kind, where=where(key), message=message)
        if self._aligned:
            yield from self._unaligned(self._aligned)

    def different_start(self, other: Recording | None) -> Key | None:
        theirs = other.start if other else {}
        return next((key for key, mark in self.eager.start.items() if theirs.get(key, mark) != mark), None)


def compare(request: Compare) -> Comparison:
    comparer = _Comparer(request)
    kept: dict[tuple[str, str], dict[str, Mismatch]] = {}
    for mismatch in comparer.all():
        group = kept.setdefault((mismatch.check, mismatch.kind), {})
        if len(group) < _MAX_PER_KIND:
            group.setdefault(mismatch.where.partition(" (pass")[0], mismatch)
    found = [mismatch for group in kept.values() for mismatch in group.values()]
    first = next((m for m in found if m.kind == "differs"), None)
    if first and (key := comparer.different_start(comparer.compiled)):
        message = "already differed before the first call, so the factory may not follow the gate's seed"
        found.insert(
            found.index(first) + 1, Mismatch(check=first.check, kind="differs", where=quote(key.path), message=message)
        )
    return Comparison(mismatches=tuple(found), wants_reference=comparer.wants_reference)
