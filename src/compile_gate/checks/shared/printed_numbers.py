"""Compares the numbers that a script prints with its eager run's, step by step, and sketches them for a baseline."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from compile_gate.checks.shared import waivers
from compile_gate.config.checks import ClosenessRule
from compile_gate.schema.measurement import Outputs, OutputSketch
from compile_gate.schema.record import Record
from compile_gate.schema.values import Comparison, Difference, Place, Tally, WrongElements, rtol_of

_LEAST_TOLERANCE = 1e-3  # as for `outputs`: there is no reference that could tell rounding from a smaller fault
# Near zero a relative tolerance allows nothing, so it also applies to this share of the series' size.
_SHARE_OF_SIZE = 0.1
# That size is capped at this many medians, so that a placeholder such as `best=1e9` cannot set it. The cap is at
# least 1, for a loss that falls to zero.
_MOST_SIZE_IN_MEDIANS = 10
_STORED_STEPS = 24
_LEAST_NOISE_MULTIPLE = 10  # what the waiver for script noise falls to, with five numbers or more


class PrintedNumber(Record):
    """One number that a script printed, and the precision that it was printed with."""

    value: float
    resolution: float  # what its last printed digit is worth


class PrintedNoise(Record):
    """The amount by which the numbers of one name may differ between two correct runs."""

    distance: float = 0.0
    in_length: bool = False  # the runs print different counts of them


PrintedSeries = Sequence[PrintedNumber]
Values = Mapping[str, PrintedSeries]  # by name


def _magnitudes(series: PrintedSeries) -> list[float]:
    """Return the absolute values of the finite numbers, or a single zero if there are none."""
    return [abs(number.value) for number in series if math.isfinite(number.value)] or [0.0]


def typical_size(magnitudes: Sequence[float]) -> float:
    """Return the RMS, capped so that a few very large numbers cannot dominate it."""
    rms = math.hypot(*magnitudes) / math.sqrt(len(magnitudes))
    return min(rms, max(1.0, _MOST_SIZE_IN_MEDIANS * statistics.median_low(magnitudes)))


def _size(series: PrintedSeries) -> float:
    return typical_size(_magnitudes(series))


def _printing_allowance(compiled: PrintedNumber, eager: PrintedNumber, size: float) -> float:
    """Return how far rounding for print may move two numbers apart. Either run may have dropped trailing zeros."""
    most = waivers.SCRIPT_ROUNDING.bound * max(abs(eager.value), size)
    printed = [number.resolution for number in (compiled, eager) if number.resolution]  # "1" may stand for "1.00"
    return 1.01 * min(min(printed, default=0.0), most)


def _rounding_allowance(step: int, eager: PrintedNumber, size: float, dtype: str, rule: ClosenessRule) -> float:
    """Return how far floating-point rounding may move two numbers apart at this step.

    Each run trains its own weights, so the default allowance grows from step to step.
    """
    if rule.atol is not None or rule.rtol is not None:
        return (rule.atol or 0) + (rule.rtol or 0) * abs(eager.value)
    first_step = max(_LEAST_TOLERANCE, 2 * rtol_of(dtype))
    tolerance = min(first_step * math.sqrt(step + 1), waivers.SCRIPT_ROUNDING.bound)
    return tolerance * (abs(eager.value) + _SHARE_OF_SIZE * size)


def _differences(
    name: str, ours: PrintedSeries, theirs: PrintedSeries, dtype: str, rule: ClosenessRule, noise: PrintedNoise
) -> Iterator[Difference]:
    """Yield the differences between the compiled run's numbers of one name (`ours`) and eager's (`theirs`)."""
    size = _size(theirs)
    if len(ours) != len(theirs) and not noise.in_length:
        place = Place(check="numerics", path=name, call=min(len(ours), len(theirs)), printed=True)
        if len(ours) > len(theirs):
            yield Difference(place=place, kind="form", compiled_form="a number")
        else:
            yield Difference(place=place, kind="form", eager_form="a number")
    for step, (compiled, eager) in enumerate(zip(ours, theirs, strict=False)):
        place = Place(check="numerics", path=name, call=step, printed=True)
        error = abs(compiled.value - eager.value)
        if not math.isfinite(compiled.value) and repr(compiled.value) == repr(eager.value):
            yield Difference(place=place, kind="nonfinite", compiled_nonfinite=1, eager_nonfinite=1)
            continue
        allowed = (
            _rounding_allowance(step, eager, size, dtype, rule)
            + _printing_allowance(compiled, eager, size)
            + noise.distance
        )
        if not math.isfinite(error) or error > allowed:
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


def compare(
    ours: Values, theirs: Values, dtype: str, rule: ClosenessRule, noise: Mapping[str, PrintedNoise] | None = None
) -> Comparison:
    """Compare a compiled run's numbers (`ours`) with eager's (`theirs`). `noise` widens the tolerance, by name."""
    differences: list[Difference] = []
    for name in {**ours, **theirs}:
        own_noise = (noise or {}).get(name, PrintedNoise())
        differences += _differences(name, ours.get(name, ()), theirs.get(name, ()), dtype, rule, own_noise)
    return Comparison(
        tallies={"numerics": Tally(compared=sum(map(len, theirs.values())))},
        differences=tuple(sorted(differences, key=lambda difference: difference.place.call or 0)),
        coarsest_dtype=dtype,
    )


def differing_names(comparison: Comparison) -> set[str]:
    """Return the names whose numbers differ. A NaN that both runs print is no difference between them."""
    return {difference.place.path for difference in comparison.differences if difference.kind != "nonfinite"}


def _noise_multiple(count: int) -> float:
    """Return the safety factor on noise that was estimated from `count` numbers. Fewer numbers need a larger one."""
    return max(_LEAST_NOISE_MULTIPLE, waivers.SCRIPT_NOISE.bound / max(count, 1) ** 2)


def noise_of_eager(first: Values, second: Values, dtype: str, rule: ClosenessRule) -> dict[str, PrintedNoise]:
    """Return the noise of each name whose numbers two eager runs do not repeat."""
    noise = {}
    for name in differing_names(compare(second, first, dtype, rule)):
        one, other = first.get(name, ()), second.get(name, ())
        distances = [abs(number.value - rerun.value) for number, rerun in zip(one, other, strict=False)]
        largest = max(filter(math.isfinite, distances), default=0.0)
        noise[name] = PrintedNoise(distance=_noise_multiple(len(distances)) * largest, in_length=len(one) != len(other))
    return noise


def noise_of_other_draws(ours: Values, theirs: Values, of_eager: Mapping[str, PrintedNoise]) -> dict[str, PrintedNoise]:
    """Return eager's own noise, widened for a compiled run (`ours`) that draws other random numbers.

    Other random numbers may move a printed number by about the size that it has in both runs.
    """
    noise = {}
    for name in {**ours, **theirs}:
        compiled, eager = ours.get(name, ()), theirs.get(name, ())
        largest = min(max(_magnitudes(compiled)), max(_magnitudes(eager)))
        if not any(number.resolution for number in (*compiled, *eager)):
            largest = max(largest, 1.0)  # a count may be zero by chance
        distance = _noise_multiple(len(eager)) * largest + of_eager.get(name, PrintedNoise()).distance
        noise[name] = PrintedNoise(distance=distance, in_length=True)
    return noise


def _resolution(series: PrintedSeries) -> float:
    """Return one resolution for all steps.

    The result is capped, so that a few large numbers such as "1.2e+03" cannot loosen the tolerance of the rest.
    """
    resolutions = [number.resolution for number in series if math.isfinite(number.value)] or [0.0]
    for_most = max(min(resolutions), waivers.SCRIPT_ROUNDING.bound * statistics.median_low(_magnitudes(series)))
    return min(max(resolutions), for_most, waivers.SCRIPT_ROUNDING.bound * _size(series))


def _sketch(name: str, series: PrintedSeries) -> OutputSketch:
    """Return a sketch that keeps a few evenly spaced steps of the series."""
    count = min(len(series), _STORED_STEPS)
    kept = [series[round(index * (len(series) - 1) / max(count - 1, 1))] for index in range(count)]
    return OutputSketch(
        path=name,
        dtype="float32",
        elements=len(series),
        steps=tuple(number.value if math.isfinite(number.value) else 0.0 for number in kept),
        resolution=_resolution(kept),
    )


def outputs(values: Values, dtype: str) -> Outputs:
    """Return the printed numbers in the form that the `outputs` check stores and compares."""
    sketches = tuple(_sketch(name, series) for name, series in values.items())
    return Outputs(sketches=sketches, dtype=dtype, inputs=(), weights=())
