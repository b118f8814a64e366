"""Sketches, which stand in for tensors that are too large to keep.

A tensor is cut into blocks of neighbouring elements. For each block the sketch holds a sum of its elements with seeded
weights, and their norm. The sum is linear, so the difference of two sketches is the sketch of the difference: its size
estimates the error without bias, and one wrong element moves it by about as much as the element is wrong.

A mask's fill values would swamp the sum and the norm of their block. So very large elements have a sum and a norm of
their own. Adding the two sums gives the sum of the whole block again.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from compile_gate.worker.workload import chunks

_PERIOD = 2**20  # the weights repeat after this many elements, so it is also the longest block
_LEAST_NUMBERS, _MOST_NUMBERS = 256, 2**24  # for one tensor
_LARGEST = 1e30  # so that the fill values of masks leave a block's sum and norm finite in float32
_SCALE_SAMPLE = 65521  # about this many elements are sampled for a tensor's scale
_MASK_FILL = 1e4  # a magnitude from here on may be a mask's fill value, and is left out of the scale
# Elements of this magnitude or more are summed separately. They count as fill values if no magnitude lies in
# `_EMPTY_RANGE`, so that rounding cannot carry one across. The smallest common fill value that swamps a sum is 1,000.
LARGE = 512.0
_EMPTY_RANGE = (256.0, 960.0)


def limit_for(sizes: Iterable[int], budget: int) -> int:
    """Return the most numbers to keep of each tensor, so that all fit the budget. Small tensors are kept whole."""
    ordered = sorted(sizes)
    for index, size in enumerate(ordered):
        share = budget // (len(ordered) - index)
        if size > share:
            return max(share, _LEAST_NUMBERS)
        budget -= size
    return max(ordered, default=0)


def block_for(size: int, limit: int) -> int:
    """Return the block length for a tensor of `size` elements, where 1 means that it is kept whole.

    The length is a power of two, so that a sketch can be folded into a coarser one.
    """
    if size <= limit:
        return 1
    blocks = max(1, min(limit, _MOST_NUMBERS) // 2)
    shortest_length = -(-size // blocks)  # rounded up
    power_of_two = 1 << (shortest_length - 1).bit_length()
    return min(power_of_two, _PERIOD)


def wide(values: torch.Tensor) -> torch.Tensor:
    """Convert to float64, or to complex128 if the values are complex."""
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Return the seeded weights of the sums.

    They have either sign and a magnitude near 1, but all differ, so that swapping two elements changes the sum.
    """
    generator = np.random.default_rng(0)
    return torch.from_numpy(generator.uniform(0.75, 1.25, _PERIOD) * generator.choice([-1, 1], _PERIOD)).to(device)


def _padded_rows(values: torch.Tensor, length: int) -> torch.Tensor:
    padding = -len(values) % length
    if padding:
        values = torch.cat([values, values.new_zeros(padding)])
    return values.view(-1, length)


def _sums_and_norms(values: torch.Tensor, block: int) -> torch.Tensor:
    weights = _weights(values.device)[: len(values)]
    weighted = (_padded_rows(values, len(weights)) * weights).view(-1)[: len(values)]
    return torch.stack(
        [_padded_rows(weighted, block).sum(1), torch.linalg.vector_norm(_padded_rows(values, block), dim=1)], 1
    )


def pairs_of(chunk: torch.Tensor, block: int, *, large_apart: bool) -> torch.Tensor:
    """Return the sum and the norm of each block of a chunk, which must begin at a multiple of the weights' period.

    With `large_apart`, each row has two such pairs: one of the ordinary elements, and one of the large ones.
    """
    if chunk.is_complex():
        chunk = chunk.real + 0.618 * chunk.imag  # any linear mix will do in which a change of either part shows
    values = chunk.to(torch.float64).nan_to_num(0, 0, 0).clamp_(-_LARGEST, _LARGEST)
    if not large_apart:
        return _sums_and_norms(values, block)
    large = values * (values.abs() >= LARGE)
    return torch.cat([_sums_and_norms(values - large, block), _sums_and_norms(large, block)], 1)


def with_both_pairs(pairs: torch.Tensor) -> torch.Tensor:
    """Add a pair of zeros to the sketch of a tensor that has no large elements."""
    return torch.nn.functional.pad(pairs, (0, 4 - pairs.shape[1]))


def added(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the sketch of the sum of two tensors, given their sketches.

    The norms are estimates, which is enough because they only set the scale of errors.
    """
    if first.shape != second.shape:
        first, second = with_both_pairs(first), with_both_pairs(second)
    total = first + second
    total[:, 1::2] = torch.hypot(first[:, 1::2], second[:, 1::2])
    return total


def folded(pairs: torch.Tensor, factor: int) -> torch.Tensor:
    """Return the sketch with blocks that are `factor` times as long."""
    sums, norms = (_padded_rows(column.contiguous(), factor) for column in pairs.to(torch.float64).unbind(1))
    return torch.stack([sums.sum(1), torch.linalg.vector_norm(norms, dim=1)], 1)


@dataclass(frozen=True)
class Traits:
    """Statistics of all of a tensor's elements, which are recorded whether or not the tensor is kept whole."""

    nans: int = 0
    infinities: int = 0  # of either sign
    negative_infinities: int = 0
    scale: float = 0.0  # a typical magnitude, which zeros, outliers and the fill values of masks do not move
    has_large: bool = False
    has_fills: bool = False  # its large elements stand far apart from the others, as the fill values of a mask do

    def __add__(self, other: "Traits") -> "Traits":
        return Traits(
            self.nans + other.nans,
            self.infinities + other.infinities,
            self.negative_infinities + other.negative_infinities,
            max(self.scale, other.scale),
            self.has_large or other.has_large,
            self.has_fills and other.has_fills,
        )


def scale_of(sample: torch.Tensor) -> float:
    """Return the median magnitude of the finite, non-zero elements, without a mask's fill values if others exist."""
    sizes = wide(sample).abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    ordinary = sizes[sizes < _MASK_FILL]
    if ordinary.numel():
        sizes = ordinary
    return float(sizes.median()) if sizes.numel() else 0.0


def magnitude_counts(chunk: torch.Tensor) -> torch.Tensor:
    """Count the finite elements whose magnitude is below `_EMPTY_RANGE`, is within it, and is `LARGE` or more."""
    is_floating = chunk.is_floating_point() or chunk.is_complex()
    sizes = chunk.abs() if is_floating else chunk.float().abs()
    groups = (
        sizes < _EMPTY_RANGE[0],
        (sizes >= _EMPTY_RANGE[0]) & (sizes < _EMPTY_RANGE[1]),
        (sizes >= LARGE) & sizes.isfinite(),
    )
    return torch.stack([group.count_nonzero() for group in groups])


def shows_fills(ordinary: int, in_the_gap: int, large: int) -> bool:
    """Whether a tensor with these `magnitude_counts` holds the fill values of a mask."""
    return ordinary > 0 and large > 0 and in_the_gap == 0


def traits_of(tensor: torch.Tensor) -> Traits:
    stride = max(1, tensor.numel() // _SCALE_SAMPLE) | 1
    counts, samples = [], []
    for chunk in chunks.flat_chunks(tensor):
        if chunk.element_size() == 1:  # float8 has few operators
            chunk = chunk.float()
        infinite = chunk.isinf()
        negative = chunk.isneginf() if chunk.is_floating_point() else torch.zeros_like(infinite)
        nonfinite = torch.stack([mask.count_nonzero() for mask in (chunk.isnan(), infinite, negative)])
        counts.append(torch.cat([nonfinite, magnitude_counts(chunk)]))
        samples.append(chunk[::stride].clone())
    if not counts:
        return Traits()
    nans, infinities, negative_infinities, ordinary, in_between, large = torch.stack(counts).sum(0).tolist()
    has_fills = tensor.is_floating_point() and shows_fills(ordinary, in_between, large)
    sample = torch.cat(samples)
    if has_fills:
        sample = sample[sample.abs() < LARGE]
    return Traits(nans, infinities, negative_infinities, scale_of(sample), large > 0, has_fills)


def sketch_of(tensor: torch.Tensor, block: int, *, large_apart: bool = False) -> torch.Tensor:
    """Return a tensor's sketch, with a row for each block. `pairs_of` describes the columns."""
    needs_float64 = tensor.element_size() >= 8 or not tensor.is_floating_point()
    dtype = torch.float64 if needs_float64 else torch.float32
    parts = (pairs_of(chunk, block, large_apart=large_apart) for chunk in chunks.flat_chunks(tensor))
    return torch.cat([part.to(dtype) for part in parts])
