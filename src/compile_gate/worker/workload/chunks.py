"""Reads a tensor of any size in chunks, on its own device, so that the gate's temporaries stay small."""

import functools
import hashlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch

from compile_gate.torch_compat import tensors

# Up to this many elements, copying a tensor to the CPU costs less than launching kernels for it.
SMALL = 2**16
_ROW_WORDS = 2**14


def chunk_length(device: torch.device) -> int:
    """Return the number of elements in a chunk, which is a power of two.

    That is 8 MiB of float64 on the CPU, and on a GPU enough for the cost of launches not to matter.
    """
    return 2**20 if device.type == "cpu" else 2**23


def _pieces(tensor: torch.Tensor, length: int) -> Iterator[torch.Tensor]:
    """Yield a tensor's elements in order, in flat pieces of at most `length`."""
    if tensor.is_contiguous() or tensor.numel() <= length or tensor.dim() == 1:
        yield from tensor.reshape(-1).split(length)
        return
    row = tensor[0].numel()
    if row > length:
        for subtensor in tensor:
            yield from _pieces(subtensor, length)
    else:
        yield from (rows.reshape(-1) for rows in tensor.split(length // row))


def flat_chunks(tensor: torch.Tensor, length: int | None = None) -> Iterator[torch.Tensor]:
    """Yield a tensor's elements in order, `length` at a time. A large non-contiguous tensor is never copied whole."""
    length = length or chunk_length(tensor.device)
    rest = None
    for piece in _pieces(tensor, length):
        if rest is not None and len(rest):
            rest = torch.cat([rest, piece])
        else:
            rest = piece
        if len(rest) >= length:
            yield rest[:length]
            rest = rest[length:]
    if rest is not None and len(rest):
        yield rest


def bytes_of(chunk: torch.Tensor) -> torch.Tensor:
    """Return a flat chunk's bytes as a uint8 tensor."""
    if chunk.stride(0) != 1:
        chunk = chunk.clone(memory_format=torch.contiguous_format)
    return chunk.view(torch.uint8)


def host_buffer(size_bytes: int, device: torch.device) -> torch.Tensor:
    """Return CPU memory for bytes that go to a device or come from it.

    For a GPU it is pinned, since torch reuses pinned memory. In a virtual machine, the page faults of fresh memory
    take several times as long as the copy.
    """
    return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def write(tensor: torch.Tensor, file: IO[bytes]) -> None:
    """Write the bytes of a tensor's elements to a file, in order."""
    for data in map(bytes_of, flat_chunks(tensor)):
        on_the_cpu = data if data.is_cpu else host_buffer(len(data), data.device).copy_(data)
        file.write(on_the_cpu.numpy().data)


@functools.cache
def _multipliers(device: torch.device) -> torch.Tensor:
    odd = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, _ROW_WORDS, np.int64) | 1
    return torch.from_numpy(odd).to(device)


def _row_checksums(data: torch.Tensor) -> torch.Tensor:
    """Reduce each row of 32-bit words to one 64-bit sum, and append the bytes that are left over.

    The multipliers are odd, so any change of one word changes its row's sum.
    """
    whole = len(data) - len(data) % (4 * _ROW_WORDS)
    aligned = data.clone() if data.storage_offset() % 4 else data
    rows = aligned[:whole].view(torch.int32).view(-1, _ROW_WORDS)
    return torch.cat([(rows * _multipliers(data.device)).sum(1).view(torch.uint8), data[whole:]])


def digest(value: torch.Tensor | np.ndarray[Any, Any]) -> str:
    """Return a hash of the dtype, the shape and every bit of every element."""
    hasher = hashlib.sha256(f"{value.dtype}".encode())
    if isinstance(value, np.ndarray):
        hasher.update(f"{value.shape}".encode())
        hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return hasher.hexdigest()[:32]
    with tensors.unobserved():
        for part in tensors.dense_parts(value).values():
            hasher.update(f"{tuple(part.shape)}".encode())
            pieces = map(bytes_of, flat_chunks(part))
            if not part.is_cpu and part.numel() > SMALL:
                pieces = map(bytes_of, [torch.cat([_row_checksums(piece) for piece in pieces])])
            for piece in pieces:
                hasher.update(piece.cpu().numpy().data)
    return hasher.hexdigest()[:32]
