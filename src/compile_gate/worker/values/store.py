"""Writes a build's numbers to a file as they are produced, and reads them back in chunks."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from compile_gate.worker.values import sketch
from compile_gate.worker.values.recording import Leaf, Stored, TensorSummary
from compile_gate.worker.workload import chunks


class ValueFile:
    """A `TensorStore` that writes to a file. A value that repeats, as from one pass to the next, is written once."""

    def __init__(self, folder: Path) -> None:
        descriptor, self._path = tempfile.mkstemp(dir=folder, suffix=".numbers")
        os.close(descriptor)
        self._written: dict[tuple[str, int], Leaf] = {}

    def _append(self, numbers: torch.Tensor, block: int) -> Stored:
        with Path(self._path).open("ab") as file:
            columns = numbers.shape[1] if block > 1 else 1
            stored = Stored(self._path, file.tell(), numbers.dtype, numbers.numel(), block, columns)
            chunks.write(numbers, file)
        return stored

    def condense(self, tensor: torch.Tensor, limit: int) -> TensorSummary:
        """Return a copy of the tensor, or its sketch if it has more than `limit` elements."""
        block = sketch.block_for(tensor.numel(), limit)
        if block == 1:
            return TensorSummary(tensor.clone(), tensor.dtype, tuple(tensor.shape))
        traits = sketch.traits_of(tensor)
        numbers = sketch.sketch_of(tensor, block, large_apart=traits.has_large)
        return TensorSummary(numbers, tensor.dtype, tuple(tensor.shape), block, traits)

    def keep(self, value: torch.Tensor | TensorSummary, limit: int) -> Leaf:
        """Write the value or its sketch to the file, unless it is there already, and return its leaf."""
        if isinstance(value, TensorSummary) and value.block > 1:
            digest = f"{value.shape}{chunks.digest(value.numbers)}"
            block = value.block
        else:
            if isinstance(value, TensorSummary):
                value = value.numbers
            if value.numel() <= chunks.SMALL:
                value = value.cpu()
            digest = chunks.digest(value)
            block = sketch.block_for(value.numel(), limit)
        if (digest, block) not in self._written:
            if isinstance(value, torch.Tensor) and block > 1:
                value = self.condense(value, limit)
            if isinstance(value, TensorSummary):
                numbers = value.numbers
                traits = value.traits
            else:
                numbers = value
                traits = sketch.traits_of(value)
            stored = self._append(numbers, block)
            self._written[digest, block] = Leaf("", tuple(value.shape), digest, stored, traits)
        return self._written[digest, block]


def _read(stored: Stored, first: int, count: int, device: torch.device) -> torch.Tensor:
    count = min(count, stored.count - first)
    data = chunks.host_buffer(count * stored.dtype.itemsize, device)
    with Path(stored.file).open("rb") as file:
        file.seek(stored.offset + first * stored.dtype.itemsize)
        file.readinto(data.numpy().data)
    return data.to(device).view(stored.dtype)


@dataclass(frozen=True)
class Piece:
    """One chunk of a stored value: its elements, or the weighted sum and the norm of each of its blocks.

    If a sketch is read with its fill values apart, the blocks of ordinary elements come first, and then the same blocks
    of large elements.
    """

    values: torch.Tensor
    norms: torch.Tensor | None = None

    @property
    def sizes(self) -> torch.Tensor:
        """The magnitude of each element, or the norm of each block."""
        if self.norms is None:
            return sketch.wide(self.values).abs()
        return self.norms

    @property
    def is_large(self) -> torch.Tensor:
        """A mask of the entries that may be fill values, if the piece was read with `fills_apart`."""
        if self.norms is None:
            return self.sizes >= sketch.LARGE
        return torch.arange(len(self.norms), device=self.norms.device) >= len(self.norms) // 2


def _piece(stored: Stored, first: int, length: int, block: int, device: torch.device, fills_apart: bool) -> Piece:
    """Read one chunk in blocks of `block` elements. `first` and `length` count the tensor's elements."""
    if stored.block == 1:
        values = _read(stored, first, length, device)
        if block == 1:
            return Piece(values)
        kept = sketch.pairs_of(values, block, large_apart=fills_apart)
        factor = 1
    else:
        first_number = stored.columns * first // stored.block
        count = stored.columns * length // stored.block
        kept = _read(stored, first_number, count, device).view(-1, stored.columns)
        factor = block // stored.block
    if fills_apart:
        pairs = torch.cat([sketch.folded(half, factor) for half in sketch.with_both_pairs(kept).split(2, 1)])
    else:  # the two pairs of a block are neighbours, so folding joins them too
        pairs = sketch.folded(kept.view(-1, 2), factor * kept.shape[1] // 2)
    return Piece(pairs[:, 0], pairs[:, 1])


def common_block(leaves: Sequence[Leaf]) -> int:
    """Return the block length in which to compare values of one shape: the longest in which any was stored."""
    return max(leaf.stored.block for leaf in leaves if leaf.stored)


def side_by_side(
    leaves: Sequence[Leaf], device: torch.device, *, fills_apart: bool = False
) -> Iterator[tuple[int, list[Piece]]]:
    """Yield the same chunk of all these values, chunk by chunk, with the index of its first element."""
    stored = [leaf.stored for leaf in leaves if leaf.stored]
    if max(entry.count for entry in stored) <= chunks.SMALL:
        device = torch.device("cpu")
    length = chunks.chunk_length(device) * min(entry.block for entry in stored)
    block = common_block(leaves)
    for first in range(0, leaves[0].size, length):
        yield first, [_piece(entry, first, length, block, device, fills_apart) for entry in stored]
