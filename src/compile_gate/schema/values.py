"""How the values of two builds differ, in numbers. A worker measures these, and the judge says what they mean."""

from dataclasses import field
from typing import Literal

from compile_gate.schema.record import Location, Record

# Two units in the last place for the half types. Reordered float32 sums differ by far more than two units, and by far
# less than 1e-4. A value that misses these goes to the reference, so they can afford to be tight.
_RTOL = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 1e-4, "complex64": 1e-4, "Python float": 1e-4}
_RTOL |= {"float64": 1e-7, "complex128": 1e-7, "Python complex": 1e-4}
_FLOAT8_RTOL = 0.25


def rtol_of(dtype: str) -> float:
    """The default relative tolerance of a dtype, or zero if its values must be equal."""
    return _FLOAT8_RTOL if "float8" in dtype else _RTOL.get(dtype.removeprefix("numpy "), 0.0)


class Place(Record):
    """One value of a workload. Calls and passes count from 0, and `call` is None for the state after the last call."""

    check: str
    path: str
    call: int | None
    pass_index: int = 0
    printed: bool = False  # by a command; `call` then counts the numbers of that name


class Distance(Record):
    """How far one build's value lies from the reference's. Relative errors are taken element by element."""

    rms: float
    relative_rms: float
    relative_max: float
    scale_error: float = 0.0  # 0.1 if the value is, on the whole, 1.1 times the reference


class AgainstReference(Record):
    """Both builds beside the reference, over the elements that are finite in eager and in the reference."""

    elements: int
    reference_rms: float
    eager_rms: float
    compiled: Distance
    eager: Distance


class Deviation(Record):
    """How far a value lies from eager's. Relative errors are taken element by element."""

    relative_rms: float
    relative_max: float
    size_change: float  # how far its RMS lies from the RMS of eager's value


class WrongElements(Record):
    """The elements of a value that are beyond the tolerance. The worst one is kept as printed, since it may be NaN.

    If `block` is more than 1, the value was too large to keep. The counts and errors are then of the weighted sums of
    blocks of that many elements, and `worst_index` is where the worst block begins.
    """

    dtype: str
    total: int
    wrong: int
    largest_error: float | None  # None if NaN or Inf is involved
    worst_index: tuple[int, ...]
    worst_compiled: str
    worst_eager: str
    block: int = 1
    wrong_at_coarsest_dtype: int = 0  # beyond the tolerance of the coarsest dtype in which the workload computes
    eager_rms: float = 0.0
    error_rms: float = 0.0
    update_rms: float | None = None  # for a trained weight: how far eager's training moved it
    after_training: bool = False  # the value comes from weights that each build has trained for itself
    of_an_optimizer: bool = False  # the value is a parameter or an optimizer's state
    is_eagers_bias: bool = False  # for a random value: on average, eager lies this far from the reference
    reference: AgainstReference | None = None
    compiled_deviation: Deviation | None = None
    perturbed_deviation: Deviation | None = None  # the largest among eager's passes with perturbed rounding


class Statistic(Record):
    """A figure of a random value, over all draws of each build."""

    compiled: float
    eager: float


class SlopeTrial(Record):
    """The slope of a forward along its gradient, over the slope that the backward claims. It should be 1."""

    ratio: float
    steady: bool  # two sizes of step gave about the same ratio, so it is neither rounding nor curvature


class Slopes(Record):
    """The trials of one group of gradients, each under another seed."""

    tensors: int
    compiled: tuple[SlopeTrial, ...]
    eager: tuple[SlopeTrial, ...]


def slope_tolerance(dtype: str) -> float:
    """How close to 1 a correct backward's ratio comes, if this is the coarsest dtype that it computes in."""
    return 0.015 if rtol_of(dtype) > rtol_of("float32") else 0.005


DifferenceKind = Literal[
    "form",  # another type or shape, or only one build has the value
    "elements",  # elements beyond the tolerance
    "nonfinite",  # NaN or Inf
    "masked",  # an output holds negative infinity in both builds; if in other places, its elements differ too
    "written",  # only the compiled build changed a parameter that was too large to copy
    "opaque",  # a value that the gate cannot look into
    "unrepeated",  # eager repeats the value from pass to pass, and the compiled build does not
    "aligned",  # elements beyond the tolerance in the build whose random numbers are aligned to eager's
    "frozen",  # random in eager, and constant when compiled
    "partly_frozen",
    "merged",  # the same random numbers as `partner`, where eager draws them apart
    "thawed",  # constant in eager, and random when compiled
    "element_mean",  # from here on: a statistic of a random value differs
    "mean",
    "spread",
    "slope",  # a gradient disagrees with the slope of its own build's forward
    "lost",  # eager changes a Python value, and the compiled build does not
    "aliased",  # from here on: an output's layout. It shares memory with `partner`, and eager's does not
    "strides",
    "requires_grad",
]


class Difference(Record):
    """One way in which one value differs. `kind` says which of the optional fields are set."""

    place: Place
    kind: DifferenceKind
    compiled_form: str | None = None  # such as "float32[4, 8]", or None if the build lacks the value
    eager_form: str | None = None
    elements: WrongElements | None = None
    compiled_nonfinite: int = 0
    eager_nonfinite: int = 0
    statistic: Statistic | None = None
    partner: Place | None = None
    slopes: Slopes | None = None
    compiled_change: tuple[str, ...] = ()  # a Python value before and after the pass
    eager_change: tuple[str, ...] = ()


class VerifyFailure(Record):
    """The workload's `verify` failed. `error` is the user's own text."""

    build: str
    pass_index: int
    error: str
    location: Location | None = None


class Tally(Record):
    """What one check had to look at, in one pass."""

    compared: int = 0  # values that hold numbers or text
    random: int = 0  # values that vary from draw to draw, which only `randomness` can judge
    sloped: int = 0  # random gradients that were held against the slope of their own forward


class Comparison(Record):
    """The subject's recording beside the eager build's, or by itself if the case is eager-only."""

    tallies: dict[str, Tally] = field(default_factory=dict)
    differences: tuple[Difference, ...] = ()
    refutations: tuple[VerifyFailure, ...] = ()
    coarsest_dtype: str = "float64"
    tf32_when_compiled: bool = False  # and not in eager
    draws: int = 0  # passes without reseeding; 0 if the workload draws no random numbers
    reference_dtype: str = ""  # empty if there is no reference
    reference_problem: str = ""  # why there is none, if one was tried
    other_start: Place | None = None  # a tensor that differed between the builds before the first call
    reference_other_start: bool = False
    outputs_picked: bool = False  # the workload has `compare=`
    changed_state: int = 0  # values of the state that the calls changed
    unlisted_state: tuple[str, ...] = ()  # tensors that the calls change, and that are not part of the state
    gradients_out_of_sight: bool = False  # the factory set them, or they arise inside a hand-captured CUDA graph
    gradients_named_apart: bool = False  # the builds have no gradient of the same name
    other_ranks: tuple["Comparison", ...] = ()
