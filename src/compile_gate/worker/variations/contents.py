"""Chooses edits from a tensor's values, so that a mask, an index or a sorted table is still valid afterwards."""

from collections.abc import Iterator

import torch

from compile_gate.schema.variations import Edit, Operation

_DATA_FACTOR = 0.75


def _is_integer(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex() and tensor.dtype != torch.bool


def _has_fractions(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds fractions, as activations do. Masks, labels and counts hold whole numbers in any dtype."""
    if tensor.is_complex():
        return True
    return tensor.is_floating_point() and bool((tensor != tensor.round()).any())


def _is_sorted(tensor: torch.Tensor, dim: int = -1) -> bool:
    """Whether all rows rise or all fall along a dimension, as positions, offsets, bin edges and most masks do."""
    if tensor.is_complex() or not tensor.dim() or tensor.shape[dim] < 2:
        return False
    earlier, later = tensor.narrow(dim, 0, tensor.shape[dim] - 1), tensor.narrow(dim, 1, tensor.shape[dim] - 1)
    return bool((earlier <= later).all() or (earlier >= later).all())


def other_data(path: str, tensor: torch.Tensor) -> Iterator[Edit]:
    """Yield the edits that give a tensor other values of the same kind.

    Rolling keeps indices in range, rows summing to 1, and matrices symmetric. If the rows are sorted, only whole rows
    are moved. A square matrix with sorted rows, such as a causal mask, is not rolled at all.
    """
    dims = tuple(dim for dim, length in enumerate(tensor.shape) if length > 1)
    if dims and _is_sorted(tensor, dims[-1]):
        is_square = len(dims) == 2 and tensor.shape[dims[0]] == tensor.shape[dims[1]]
        has_rows = len(dims) > 1 and dims[0] == 0 and not is_square
        dims = (0,) if has_rows else ()
    if dims:
        yield Edit(path=path, operation="roll", dims=dims)
    if _has_fractions(tensor):
        yield Edit(path=path, operation="scale", number=_DATA_FACTOR)


def way_to_extend(tensor: torch.Tensor, dim: int) -> Operation:
    """Return the operation that makes a tensor longer along a dimension."""
    if _is_integer(tensor) and tensor.shape[dim] > 1 and bool((tensor.diff(dim=dim) == 1).all()):
        return "count_on"
    if _is_sorted(tensor, dim) and (tensor.shape[dim] > 2 or not _has_fractions(tensor)):
        return "repeat_interleave"
    return "repeat_scaled" if _has_fractions(tensor) else "repeat"


def end_of_offsets(tensor: torch.Tensor) -> int | None:
    """Return the last value of a tensor that may hold segment offsets, such as `cu_seqlens`, or else None."""
    if not _is_integer(tensor) or tensor.dim() != 1 or len(tensor) < 2 or bool((tensor.diff() < 0).any()):
        return None
    is_a_range = bool((tensor.diff() == 1).all())
    return None if is_a_range else int(tensor[-1])


def within_length(path: str, tensor: torch.Tensor, length: int) -> Edit | None:
    """Return the edit that keeps a tensor in range, if it may hold indices into a dimension of this length.

    If its largest value equals the length, it holds lengths or offsets, and may reach the new length too.
    """
    if not _is_integer(tensor) or not tensor.numel():
        return None
    largest = int(tensor.max())
    if not 1 < largest <= length:
        return None
    return Edit(path=path, operation="clamp", length=length, offset=0 if largest == length else -1)
