"""Makes many passes without reseeding, and keeps a sample of each value's elements from every pass.

`randomness.py` compares the distributions of these samples, compiled against eager.
"""

import functools
from collections import Counter
from pathlib import Path

import torch

from compile_gate.torch_compat import tensors
from compile_gate.worker.values.keys import Key
from compile_gate.worker.values.recorder import Recorder
from compile_gate.worker.values.recording import Leaf, TensorSummary, save
from compile_gate.worker.workload import chunks

_RUN_LENGTH = 16
_MAX_IN_FULL = 128  # tensors per check that keep their whole sample. Later ones keep one number for each pass.


@functools.cache
def _sample_indices(size: int, width: int, device: torch.device) -> torch.Tensor:
    """Return the flat indices to sample from a tensor.

    Runs of elements start at each twelfth of the flat tensor, and at each quarter of its first row. So parts that were
    joined by `cat` or `stack` are sampled at the same offsets.
    """
    starts = {size * part // 12 for part in range(12)} | {width * part // 4 for part in range(4)}
    indices: set[int] = set()
    for start in starts:
        indices.update(min(start + step, size - 1) for step in range(_RUN_LENGTH))
    return torch.tensor(sorted(indices), device=device)


def _sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return all elements of a small tensor, or some elements of a large one followed by the mean of all."""
    if tensor.is_complex():
        tensor = tensor.real
    size = tensor.numel()
    if size <= 16 * _RUN_LENGTH:
        return tensor.flatten().to(torch.float64).nan_to_num(0, 0, 0).clamp(-1e30, 1e30)
    width = tensor.shape[-1]
    tensor = tensor.reshape(-1)
    total = sum(chunk.float().nan_to_num(0, 0, 0).sum(dtype=torch.float64) for chunk in chunks.flat_chunks(tensor))
    picked = tensor[_sample_indices(size, width, tensor.device)].to(torch.float64)
    return torch.cat([picked, torch.as_tensor(total / size).reshape(1)]).nan_to_num(0, 0, 0).clamp(-1e30, 1e30)


class _Sampler:
    """A `TensorStore` for passes without reseeding, which keeps only a sample of each tensor."""

    def condense(self, tensor: torch.Tensor, limit: int) -> TensorSummary:
        return TensorSummary(_sample_of(tensor), tensor.dtype, tuple(tensor.shape))

    def keep(self, value: torch.Tensor | TensorSummary, limit: int) -> Leaf:
        sample = value.numbers if isinstance(value, TensorSummary) else _sample_of(value)
        return Leaf("", tuple(sample.shape), sample=sample)


class _DrawTable:
    """The samples of one value, with a row for each pass.

    Unless `in_full`, each sample is reduced to one number, which still shows whether the value varies.
    """

    def __init__(self, first: Leaf, passes: int, in_full: bool) -> None:
        self._form = first.form
        self._in_full = in_full
        self._filled = 0
        self.rows: torch.Tensor | None = None
        if first.sample is not None:
            columns = first.size if in_full else 1
            self.rows = first.sample.new_empty(passes, columns)

    def add(self, leaf: Leaf) -> None:
        if leaf.form != self._form:
            return
        sample = leaf.sample
        if self.rows is not None and sample is not None:
            if self._in_full:
                self.rows[self._filled] = sample
            else:
                ramp = torch.linspace(1, 2, len(sample), device=sample.device)
                self.rows[self._filled] = (sample * ramp).sum() / max(1, len(sample))
        self._filled += 1

    def is_whole(self, passes: int) -> bool:
        """Whether every pass had the value, with the same dtype and shape."""
        return self._filled == passes


def draw(recorder: Recorder, passes: int, path: Path) -> None:
    """Make `passes` passes without reseeding, and save the samples of every value to `path`."""
    tables: dict[Key, _DrawTable] = {}
    counts: Counter[str] = Counter()
    for _ in range(passes):
        leaves = recorder.sample(_Sampler())
        if recorder.problem:
            raise RuntimeError(recorder.problem)
        with tensors.unobserved():
            for key, leaf in leaves.items():
                if key not in tables:
                    counts[key.check] += 1
                    tables[key] = _DrawTable(leaf, passes, counts[key.check] <= _MAX_IN_FULL)
                tables[key].add(leaf)
    # None marks a value whose shape or presence is itself random.
    irregular = {key: None for key, table in tables.items() if not table.is_whole(passes)}
    drawn = {key: table.rows.cpu().numpy() for key, table in tables.items() if table.rows is not None}
    save(drawn | irregular, path)
