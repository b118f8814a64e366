"""Saves the initial value of a tensor or array, so that a change can be detected and undone."""

import enum
import mmap
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compile_gate.torch_compat import tensors
from compile_gate.worker.workload import chunks

# A copy of this size or more that does not stay on a GPU goes to a file, which costs no memory until it is read.
_FILE_BYTES = 32 * 2**20
# Floats are compared as integers of the same size, so that NaN equals itself and -0.0 differs from 0.0.
_SAME_SIZED_INTEGERS = {
    torch.float64: torch.int64,
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
}


class Keep(enum.Enum):
    """Where the copy of an initial value is kept, if there is one."""

    BESIDE_IT = enum.auto()  # on the tensor's own device, from where it is restored fastest
    OFF_DEVICE = enum.auto()
    ZEROS = enum.auto()  # no copy: the tensor started as zeros
    NOTHING = enum.auto()  # no copy: a change is detected, but cannot be undone


def _copy_to_file(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """Return a copy of the tensor that is memory-mapped from a temporary file."""
    with tempfile.TemporaryFile(dir=folder) as file:
        chunks.write(tensor, file)
        file.flush()
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=tensor.dtype).view(tensor.shape)


def _copy(leaf: torch.Tensor | np.ndarray[Any, Any], keep: Keep, folder: Path) -> Any:
    if keep in (Keep.ZEROS, Keep.NOTHING):
        return None
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    with tensors.unobserved():
        tensor = leaf.detach()
        if keep is Keep.BESIDE_IT and not tensor.is_cpu:
            return tensor.clone()
        is_large = tensor.layout == torch.strided and not tensor.is_quantized and tensor.nbytes >= _FILE_BYTES
        if is_large:
            return _copy_to_file(tensor.resolve_conj(), folder)
        return tensor.to("cpu", copy=True)


def _float_bits(value: object) -> torch.Tensor | None:
    """Return a view of a plain float tensor on the CPU as integers, or None for any other value."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    is_plain = value.is_cpu and value.layout == torch.strided and not value.is_nested and not value.is_neg()
    if not is_plain or value.dtype not in _SAME_SIZED_INTEGERS:
        return None
    return value.detach().view(_SAME_SIZED_INTEGERS[value.dtype])


class InitialValue:
    """The digest of a tensor or array before the first pass, and a copy of it as `keep` says."""

    def __init__(self, leaf: torch.Tensor | np.ndarray[Any, Any], keep: Keep, folder: Path) -> None:
        self.leaf = leaf
        self.keep = keep
        self.saved = _copy(leaf, keep, folder)
        self.digest = "" if keep is Keep.ZEROS else chunks.digest(leaf)

    def equals_its_copy_in_memory(self) -> bool:
        """Whether this is a float tensor on the CPU that still equals a copy in memory, bit for bit.

        A copy in a file is not read, since it would then take memory.
        """
        with tensors.unobserved():
            bits, saved_bits = _float_bits(self.leaf), _float_bits(self.saved)
            if bits is None or saved_bits is None or saved_bits.nbytes >= _FILE_BYTES:
                return False
            return self.leaf.dtype == self.saved.dtype and torch.equal(bits, saved_bits)

    def changed(self) -> bool:
        if self.keep is Keep.ZEROS:
            return True
        if self.equals_its_copy_in_memory():  # this takes a quarter of the time of a digest
            return False
        return chunks.digest(self.leaf) != self.digest

    def restore(self) -> None:
        if isinstance(self.leaf, np.ndarray):
            np.copyto(self.leaf, self.saved)
        elif self.saved is not None and (self.leaf.shape, self.leaf.dtype) != (self.saved.shape, self.saved.dtype):
            self.leaf.data = self.saved.to(self.leaf.device, copy=True)
        elif self.keep is not Keep.NOTHING:
            with torch.inference_mode():  # the one mode in which every kind of tensor may be written
                if self.keep is Keep.ZEROS:
                    self.leaf.zero_()
                else:
                    self.leaf.copy_(self.saved)
