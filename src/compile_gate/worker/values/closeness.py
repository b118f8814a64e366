"""Measures how far a compiled value is from the eager one, and both from the reference, reading each chunk once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from compile_gate.schema.protocol import Tolerance
from compile_gate.schema.values import AgainstReference, Deviation, Distance, WrongElements, rtol_of
from compile_gate.worker.values import store
from compile_gate.worker.values.recording import Leaf
from compile_gate.worker.values.sketch import wide
from compile_gate.worker.values.store import Piece

# The default absolute tolerances. The first is the error that cancellation leaves of float32 values near 1.
_ATOL, _ATOL_FLOAT64 = 1e-6, 1e-12
_LARGEST = 1e300  # figures are capped at this, because records cannot hold infinities
# If every element of a block is within its tolerance, the block's weighted sum is within this many times the norm of
# those tolerances, in all but one block in 10^7; and the RMS over many blocks is within little more than once.
_BLOCK_BOUND, _RMS_BOUND = 7.0, 1.2
# Adam takes a full-size step even for a gradient that is only rounding noise. A gradient counts as such noise if it
# differs between the builds by more than this share.
_NOISY_GRADIENT = 0.1
_SHARE_OF_GRADIENTS = 0.01


def noise_among(gradients: Iterable[Leaf]) -> float:
    """Return the size which, times `rtol`, is the rounding noise to expect in any of these gradients.

    A gradient that is zero in exact arithmetic still holds noise, in proportion to the other gradients.
    """
    return max((leaf.traits.scale for leaf in gradients), default=0.0) * _SHARE_OF_GRADIENTS


def _sum_of_squares(values: torch.Tensor) -> float:
    return min(float(values.nan_to_num(0, 0, 0).abs().square().sum()), _LARGEST)


def _rms(squares: float, count: int) -> float:
    if not count:
        return 0.0
    return math.sqrt(min(squares, _LARGEST) / count)


@dataclass
class _ToleranceCounter:
    """Counts the elements, or the blocks, that are beyond one tolerance."""

    atol: float
    rtol: float
    block: int
    beyond_an_element: int = 0  # beyond the tolerance of a single element
    beyond_typical: int = 0
    beyond_bound: int = 0
    error_squares: float = 0.0
    limit_squares: float = 0.0

    def add(self, errors: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        """Count one chunk, and return a mask of where the error is beyond the tolerance of a single element."""
        root = math.sqrt(self.block)
        limits = self.atol * root + self.rtol * sizes.nan_to_num(0, 0, 0)
        beyond = errors > limits / root
        self.beyond_an_element += int(beyond.count_nonzero())
        if self.block > 1:
            self.beyond_typical += int((errors > limits).count_nonzero())
            self.beyond_bound += int((errors > min(1.25 * root, _BLOCK_BOUND) * limits).count_nonzero())
            self.error_squares += _sum_of_squares(errors)
            self.limit_squares += _sum_of_squares(limits)
        return beyond

    @property
    def proven(self) -> int:
        """The number of elements or blocks which prove that some element is beyond the tolerance."""
        if self.block == 1:
            return self.beyond_an_element
        if self.error_squares > _RMS_BOUND**2 * self.limit_squares:
            return self.beyond_typical
        return self.beyond_bound


def _new_counter(
    want: Leaf, tolerance: Tolerance, block: int, least_rtol: float, least_atol: float
) -> _ToleranceCounter:
    """Return a counter for the stated tolerance, with defaults from the dtype and scale of `want`."""
    if not rtol_of(want.label) and not tolerance.stated:
        return _ToleranceCounter(0.0, 0.0, block)
    rtol = tolerance.rtol
    if rtol is None:
        rtol = max(rtol_of(want.label), least_rtol)
    atol = tolerance.atol
    if atol is None:
        is_double = "64" in want.label and "complex64" not in want.label
        default_floor = _ATOL_FLOAT64 if is_double else _ATOL
        atol = max(rtol * want.traits.scale, least_atol or default_floor)
    return _ToleranceCounter(atol, rtol, block)


@dataclass
class _DistanceSums:
    """Running sums of a value's absolute and relative errors."""

    squares: float = 0.0
    relative_squares: float = 0.0
    relative_max: float = 0.0
    along_reference: float = 0.0

    def add(self, errors: torch.Tensor, sizes: torch.Tensor) -> None:
        relative = (errors / sizes).nan_to_num(0, _LARGEST)
        self.squares += _sum_of_squares(errors)
        self.relative_squares += _sum_of_squares(relative)
        self.relative_max = max(self.relative_max, float(relative.max()))

    def result(self, count: int, block: int, reference_squares: float) -> Distance:
        relative_rms = _rms(self.relative_squares, count)
        return Distance(
            rms=_rms(self.squares, count * block),
            relative_rms=relative_rms,
            relative_max=self.relative_max,
            scale_error=max(-_LARGEST, min(self.along_reference / (reference_squares or math.inf), _LARGEST)),
        )


@dataclass
class _ReferenceSums:
    """Running sums of how far the compiled and eager values are from the reference.

    Errors are relative to each element's size, so that large elements do not hide small ones.
    """

    scale: float
    block: int
    count: int = 0
    reference_squares: float = 0.0
    eager_squares: float = 0.0
    truth_squares: float = 0.0  # for a sketch, of its sums and not of its norms
    compiled: _DistanceSums = field(default_factory=_DistanceSums)
    eager: _DistanceSums = field(default_factory=_DistanceSums)

    def add(self, ours: torch.Tensor, theirs: torch.Tensor, eager: Piece, exact: Piece, counts: torch.Tensor) -> None:
        usable = wide(exact.values).isfinite() & theirs.isfinite() & counts
        truth = torch.where(usable, wide(exact.values), 0.0)
        sizes = exact.sizes
        self.count += int(usable.count_nonzero())
        self.reference_squares += _sum_of_squares(sizes * usable)
        self.eager_squares += _sum_of_squares(eager.sizes * usable)
        self.truth_squares += _sum_of_squares(truth * usable)
        sizes = torch.where(usable, sizes + self.scale * math.sqrt(self.block), 1.0)
        for distance, values in ((self.compiled, ours), (self.eager, theirs)):
            distance.add(torch.where(usable, (values - truth).abs(), 0.0), sizes)
            distance.along_reference += float(((values - truth) * truth.conj()).real.nan_to_num(0, 0, 0).sum())

    def result(self) -> AgainstReference:
        return AgainstReference(
            elements=self.count,
            reference_rms=_rms(self.reference_squares, self.count * self.block),
            eager_rms=_rms(self.eager_squares, self.count * self.block),
            compiled=self.compiled.result(self.count, self.block, self.truth_squares),
            eager=self.eager.result(self.count, self.block, self.truth_squares),
        )


@dataclass
class _DeviationSums:
    """Running sums of how far a value is from eager's."""

    least_size: float  # an error is taken relative to its element's size plus this
    count: int = 0
    squares: float = 0.0
    eager_squares: float = 0.0
    distance: _DistanceSums = field(default_factory=_DistanceSums)

    def add(self, errors: torch.Tensor, got: Piece, eager: Piece, counts: torch.Tensor) -> None:
        self.count += int(counts.count_nonzero())
        self.squares += _sum_of_squares(got.sizes * counts)
        self.eager_squares += _sum_of_squares(eager.sizes * counts)
        self.distance.add(errors * counts, eager.sizes + self.least_size)

    def result(self, elements: int) -> Deviation:
        return Deviation(
            relative_rms=_rms(self.distance.relative_squares, self.count),
            relative_max=self.distance.relative_max,
            size_change=abs(_rms(self.squares, elements) - _rms(self.eager_squares, elements)),
        )


def _new_deviation(want: Leaf, block: int) -> _DeviationSums:
    return _DeviationSums((want.traits.scale or 1.0) * math.sqrt(block))


def _counted_entries(errors: torch.Tensor, eager: Piece, has_fills: bool, rtol: float) -> torch.Tensor:
    """Return a mask of the entries that count, which are all but the fill values that both builds have.

    A matching fill value says nothing, and would swamp every statistic.
    """
    if not has_fills:
        return torch.ones_like(errors, dtype=torch.bool)
    return ~eager.is_large | (errors > rtol * eager.sizes)


def _errors(got: Piece, want: Piece, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Return the absolute errors: zero where both hold the same NaN or Inf, and infinite where only one does."""
    errors = (ours - theirs).abs().nan_to_num(math.inf, math.inf)
    if not got.values.is_floating_point() and not got.values.is_complex():  # float64 cannot tell large integers apart
        return torch.where(got.values != want.values, errors.clamp(min=1), 0.0)
    return errors.masked_fill_((ours == theirs) | (ours.isnan() & theirs.isnan()), 0.0)


def _without_noise_steps(
    ours: torch.Tensor, theirs: torch.Tensor, gradients: Sequence[Piece], largest_step: float
) -> torch.Tensor:
    """Return the compiled weights, with eager's wherever the gradients differed by a large share of their size.

    The `gradients` check decides whether such gradients differ by more than rounding.
    """
    could_be_a_step = (ours - theirs).abs() <= largest_step
    for compiled, eager in zip(gradients[::2], gradients[1::2], strict=True):
        noisy = (wide(compiled.values) - wide(eager.values)).abs() > _NOISY_GRADIENT * eager.sizes
        ours = torch.where(noisy & could_be_a_step & ours.isfinite() & theirs.isfinite(), theirs, ours)
    return ours


@dataclass(frozen=True)
class _WorstElement:
    """The element with the largest error so far, with its value in each build as text."""

    error: float = -1.0
    flat_index: int = 0
    compiled: str = ""
    eager: str = ""


def wrong_elements(
    got: Leaf,
    want: Leaf,
    tolerance: Tolerance,
    device: torch.device,
    *,
    coarsest_rtol: float,
    least_atol: float = 0.0,
    exact: Leaf | None = None,
    gradients: Sequence[Leaf] = (),
    largest_step: float = math.inf,
) -> WrongElements | None:
    """Describe the elements of `got` that are beyond the tolerance of eager's `want`, or return None if none are.

    Both must have the same dtype and shape. `exact` is the reference's value. For a weight, `gradients` are its own,
    alternating compiled and eager. Noise in them explains a difference of up to `largest_step` in an element.
    """
    if got.stored is None or want.stored is None or want.shape is None:
        return None
    compared = [got, want]
    if exact:
        compared.append(exact)
    block = store.common_block(compared)
    if block > 1 or (gradients and store.common_block(gradients) > 1):
        gradients = ()  # a sketch does not say which elements were noise
    strict = _new_counter(want, tolerance, block, 0.0, least_atol)
    coarse = _new_counter(want, tolerance, block, coarsest_rtol, least_atol)
    reference = None
    if exact:
        scale = max(exact.traits.scale, want.traits.scale)
        reference = _ReferenceSums(scale or 1.0, block)
    worst = _WorstElement()
    deviation = _new_deviation(want, block)
    has_fills = want.traits.has_fills
    for first, pieces in store.side_by_side([*compared, *gradients], device, fills_apart=has_fills):
        eager = wide(pieces[1].values)
        compiled = _without_noise_steps(wide(pieces[0].values), eager, pieces[len(compared) :], largest_step)
        errors = _errors(pieces[0], pieces[1], compiled, eager)
        counted = _counted_entries(errors, pieces[1], has_fills, strict.rtol / math.sqrt(block))
        errors = errors * counted
        sizes = pieces[1].sizes * counted
        coarse.add(errors, sizes)
        at = int(torch.where(strict.add(errors, sizes), errors, -1.0).argmax())
        if strict.beyond_an_element and float(errors[at]) > worst.error:
            blocks = len(errors)
            if has_fills and block > 1:  # each block stands twice: its ordinary elements, and its large ones
                blocks //= 2
            index = first + at % blocks * block
            worst = _WorstElement(float(errors[at]), index, f"{compiled[at].item():.6g}", f"{eager[at].item():.6g}")
        deviation.add(errors, pieces[0], pieces[1], counted)
        if reference:
            reference.add(compiled, eager, pieces[1], pieces[2], counted)
    nonfinite = [(leaf.traits.nans, leaf.traits.infinities, leaf.traits.negative_infinities) for leaf in (got, want)]
    broken = worst.error == math.inf or nonfinite[0] != nonfinite[1]
    # Without a stated tolerance, this only selects the values to check against the reference. So a block can be held to
    # the tolerance of a single element.
    wrong = strict.proven if tolerance.stated else strict.beyond_an_element
    if not wrong and not broken:
        return None
    return WrongElements(
        dtype=want.label,
        total=-(-want.size // block),
        wrong=max(wrong, 1),
        block=block,
        largest_error=None if broken else min(worst.error, _LARGEST),
        worst_index=tuple(map(int, np.unravel_index(worst.flat_index, want.shape))),
        worst_compiled=worst.compiled,
        worst_eager=worst.eager,
        wrong_at_coarsest_dtype=coarse.proven,
        eager_rms=_rms(deviation.eager_squares, want.size),
        error_rms=_rms(deviation.distance.squares, want.size),
        reference=reference.result() if reference else None,
        compiled_deviation=deviation.result(want.size),
    )


def largest_deviation(pairs: Sequence[tuple[Leaf, Leaf]], device: torch.device) -> Deviation | None:
    """Return the maximum of each figure of `Deviation` over the pairs. The second value of a pair is eager's."""
    found = []
    for got, want in pairs:
        block = store.common_block([got, want])
        has_fills = want.traits.has_fills
        deviation = _new_deviation(want, block)
        for _, (got_piece, want_piece) in store.side_by_side([got, want], device, fills_apart=has_fills):
            errors = _errors(got_piece, want_piece, wide(got_piece.values), wide(want_piece.values)).nan_to_num(0, 0)
            counted = _counted_entries(errors, want_piece, has_fills, rtol_of(want.label) / math.sqrt(block))
            deviation.add(errors, got_piece, want_piece, counted)
        found.append(deviation.result(want.size))
    if not found:
        return None
    return Deviation(
        relative_rms=max(deviation.relative_rms for deviation in found),
        relative_max=max(deviation.relative_max for deviation in found),
        size_change=max(deviation.size_change for deviation in found),
    )


def distance_rms(a: Leaf, b: Leaf | None, device: torch.device) -> float | None:
    """Return the RMS of the difference of two values, or None if one is not stored or their shapes differ."""
    if a.stored is None or b is None or b.stored is None or a.shape != b.shape:
        return None
    pairs = store.side_by_side([a, b], device)
    return _rms(sum(_sum_of_squares(wide(first.values) - wide(second.values)) for _, (first, second) in pairs), a.size)
