"""Sketches, which stand in for tensors that are too large to keep.

A tensor is cut into blocks of neighbouring elements. For each block the sketch holds a sum of its elements with seeded
weights, and their norm. The sum is linear, so the difference of two sketches is the sketch of the difference: its size
estimates the error without bias, and one wrong element moves it by about as much as the element is wrong.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from compile_gate.measure.workload import chunks

_PERIOD = 2**20  # of the weights, and so the longest block
_LEAST_NUMBERS, _MOST_NUMBERS = 256, 2**24  # for one tensor
_LARGEST = 1e30  # so that the fill values of masks leave a block's sum and norm finite in float32
_SCALE_SAMPLE, _MASK_FILL = 65521, 1e4


def limit_for(sizes: Iterable[int], budget: int) -> int:
    """The most numbers to keep of each of these tensors, so that all fit the budget. Small ones are kept whole."""
    ordered = sorted(sizes)
    for index, size in enumerate(ordered):
        if size > (share := budget // (len(ordered) - index)):
            return max(share, _LEAST_NUMBERS)
        budget -= size
    return max(ordered, default=0)


def block_for(size: int, limit: int) -> int:
    """A power of two, so that a sketch can be folded into a coarser one. 1 means that the tensor is kept whole."""
    if size <= limit:
        return 1
    blocks = max(1, min(limit, _MOST_NUMBERS) // 2)
    return min(1 << (-(-size // blocks) - 1).bit_length(), _PERIOD)


def wide(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Of either sign and near 1 in size, but all different, so that swapping two elements changes the sum."""
    generator = np.random.default_rng(0)
    return torch.from_numpy(generator.uniform(0.75, 1.25, _PERIOD) * generator.choice([-1, 1], _PERIOD)).to(device)


def _in_rows(values: torch.Tensor, length: int) -> torch.Tensor:
    padding = -len(values) % length
    return (torch.cat([values, values.new_zeros(padding)]) if padding else values).view(-1, length)


def pairs_of(chunk: torch.Tensor, block: int) -> torch.Tensor:
    """The sum and the norm of each block of a chunk, which must begin at a multiple of the weights' period."""
    if chunk.is_complex():
        chunk = chunk.real + 0.618 * chunk.imag  # any linear mix will do in which a change of either part shows
    values = chunk.to(torch.float64).nan_to_num(0, 0, 0).clamp_(-_LARGEST, _LARGEST)
    weights = _weights(chunk.device)[: len(values)]
    weighted = (_in_rows(values, len(weights)) * weights).view(-1)[: len(values)]
    return torch.stack([_in_rows(weighted, block).sum(1), torch.linalg.vector_norm(_in_rows(values, block), dim=1)], 1)


def folded(pairs: torch.Tensor, factor: int) -> torch.Tensor:
    """The sketch with blocks that are `factor` times as long."""
    sums, norms = (_in_rows(column.contiguous(), factor) for column in pairs.to(torch.float64).unbind(1))
    return torch.stack([sums.sum(1), torch.linalg.vector_norm(norms, dim=1)], 1)


@dataclass(frozen=True)
class Traits:
    """What is noted of every element, whether or not the tensor is kept whole."""

    nans: int = 0
    infinities: int = 0  # of either sign
    negative_infinities: int = 0
    scale: float = 0.0  # a typical magnitude, which zeros, outliers and the fill values of masks do not move

    def __add__(self, other: "Traits") -> "Traits":
        return Traits(
            self.nans + other.nans,
            self.infinities + other.infinities,
            self.negative_infinities + other.negative_infinities,
            max(self.scale, other.scale),
        )


def scale_of(sample: torch.Tensor) -> float:
    sizes = wide(sample).abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if (ordinary := sizes[sizes < _MASK_FILL]).numel():
        sizes = ordinary
    return float(sizes.median()) if sizes.numel() else 0.0


def traits_of(tensor: torch.Tensor) -> Traits:
    stride = max(1, tensor.numel() // _SCALE_SAMPLE) | 1
    counts, samples = [], []
    for chunk in chunks.flat_chunks(tensor):
        chunk = chunk.float() if chunk.element_size() == 1 else chunk  # float8 has few operators
        infinite = chunk.isinf()
        negative = chunk.isneginf() if chunk.is_floating_point() else torch.zeros_like(infinite)
        counts.append(torch.stack([each.count_nonzero() for each in (chunk.isnan(), infinite, negative)]))
        samples.append(chunk[::stride].clone())
    if not counts:
        return Traits()
    nans, infinities, negative_infinities = torch.stack(counts).sum(0).tolist()
    return Traits(nans, infinities, negative_infinities, scale_of(torch.cat(samples)))


def sketch_of(tensor: torch.Tensor, block: int) -> torch.Tensor:
    dtype = torch.float64 if tensor.element_size() >= 8 or not tensor.is_floating_point() else torch.float32
    return torch.cat([pairs_of(chunk, block).to(dtype) for chunk in chunks.flat_chunks(tensor)])
