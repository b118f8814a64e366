"""The numbers that a command prints, step by step: beside eager's, and as a sketch for the baseline."""

import math
from collections.abc import Iterator, Mapping, Sequence

from compile_gate.records.checks import Closeness
from compile_gate.records.measurement import Outputs, OutputSketch
from compile_gate.records.record import Record
from compile_gate.records.values import Comparison, Difference, Place, Tally, WrongElements, rtol_of

_LEAST_TOLERANCE = 1e-3  # as for `outputs`: there is no reference that could tell rounding from a smaller fault
_STORED_STEPS = 24


class Number(Record):
    value: float
    resolution: float  # what its last printed digit is worth


Series = Sequence[Number]


def _rms(series: Series) -> float:
    finite = [each.value for each in series if math.isfinite(each.value)]
    return math.hypot(*finite) / math.sqrt(len(finite) or 1)


def _differences(name: str, ours: Series, theirs: Series, dtype: str, rule: Closeness) -> Iterator[Difference]:
    size, rtol = _rms(theirs), max(_LEAST_TOLERANCE, 2 * rtol_of(dtype))
    if len(ours) != len(theirs):
        place = Place(check="numerics", path=name, call=min(len(ours), len(theirs)), printed=True)
        forms = {"compiled_form" if len(ours) > len(theirs) else "eager_form": "a number"}
        yield Difference(place=place, kind="form", **forms)  # type: ignore[arg-type]
    for step, (compiled, eager) in enumerate(zip(ours, theirs, strict=False)):
        place, error = Place(check="numerics", path=name, call=step, printed=True), abs(compiled.value - eager.value)
        if not math.isfinite(compiled.value) and repr(compiled.value) == repr(eager.value):
            yield Difference(place=place, kind="nonfinite", compiled_nonfinite=1, eager_nonfinite=1)
            continue
        # Each run trains weights of its own, so their roundings add up from step to step.
        allowed = rtol * math.sqrt(step + 1) * (abs(eager.value) + 0.1 * size)
        if rule.atol is not None or rule.rtol is not None:
            allowed = (rule.atol or 0) + (rule.rtol or 0) * abs(eager.value)
        if not math.isfinite(error) or error > allowed + 1.01 * max(compiled.resolution, eager.resolution):
            elements = WrongElements(
                dtype=dtype,
                total=1,
                wrong=1,
                largest_error=error if math.isfinite(error) else None,
                worst_index=(),
                worst_compiled=f"{compiled.value:.6g}",
                worst_eager=f"{eager.value:.6g}",
                wrong_at_coarsest_dtype=1,
                eager_rms=size,
                error_rms=error if math.isfinite(error) else 0,
            )
            yield Difference(place=place, kind="elements", elements=elements)


def compare(ours: Mapping[str, Series], theirs: Mapping[str, Series], dtype: str, rule: Closeness) -> Comparison:
    found = (_differences(name, ours.get(name, ()), theirs.get(name, ()), dtype, rule) for name in {**ours, **theirs})
    return Comparison(
        tallies={"numerics": Tally(compared=sum(map(len, theirs.values())))},
        differences=tuple(sorted((each for part in found for each in part), key=lambda each: each.place.call or 0)),
        coarsest_dtype=dtype,
    )


def _sketch(name: str, series: Series) -> OutputSketch:
    count = min(len(series), _STORED_STEPS)
    kept = [series[round(index * (len(series) - 1) / max(count - 1, 1))] for index in range(count)]
    return OutputSketch(
        path=name,
        dtype="float32",
        elements=len(series),
        steps=tuple(each.value if math.isfinite(each.value) else 0.0 for each in kept),
        resolution=max(each.resolution for each in kept),
    )


def outputs(values: Mapping[str, Series], dtype: str) -> Outputs:
    return Outputs(sketches=tuple(_sketch(*each) for each in values.items()), dtype=dtype, inputs=(), weights=())
