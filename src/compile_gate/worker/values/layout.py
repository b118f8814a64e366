"""Records and compares the layout of outputs: their strides, `requires_grad`, and what they share memory with."""

import math
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compile_gate.schema.values import Difference
from compile_gate.worker.values.keys import END, Key
from compile_gate.worker.workload import trees
from compile_gate.worker.workload.restore import stored_arrays
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

_PADDING_SHARE, _PADDING_ELEMENTS = 0.1, 64
_PRODUCT_ALIGNMENT_BYTES = 16  # Inductor may pad the rows of a matrix product to this, however short they are
_OVERLAP_WORK = 10_000  # deciding whether strided arrays overlap is hard in general, so numpy's search is bounded


@dataclass(frozen=True)
class Layout:
    """The layout of one output. `shares` names the inputs, state and other outputs whose memory it overlaps."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    requires_grad: bool
    shares: tuple[Key, ...]


class _Extent:
    """The addresses of an array's elements, on any device. The memory itself is never read."""

    def __init__(self, array: Any) -> None:
        if isinstance(array, torch.Tensor):
            self.device = str(array.device)
            size = array.element_size()
            address = array.data_ptr()
            self.strides = tuple(stride * size for stride in array.stride())
        else:
            self.device = "cpu"
            size = array.itemsize
            address = array.ctypes.data
            self.strides = array.strides
        self._array_interface = {"version": 3, "data": (address, True), "typestr": f"|V{size}"}
        self._array_interface |= {"shape": tuple(array.shape), "strides": self.strides}
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, self.strides, strict=True)]
        self._first = address + sum(min(reach, 0) for reach in reaches)
        self._end = address + sum(max(reach, 0) for reach in reaches) + size

    def overlaps(self, other: "_Extent") -> bool:
        """Whether two arrays share an element. Disjoint slices of one buffer do not, even if they interleave."""
        if self._first >= other._end or other._first >= self._end or self.device != other.device:
            return False
        this_array = np.asarray(types.SimpleNamespace(__array_interface__=self._array_interface))
        other_array = np.asarray(types.SimpleNamespace(__array_interface__=other._array_interface))
        try:
            return bool(np.shares_memory(this_array, other_array, max_work=_OVERLAP_WORK))  # type: ignore[arg-type,unused-ignore]
        except RuntimeError:  # the search gave up
            return True


def _arrays(check: str, call: int, named: dict[str, Any]) -> Iterator[tuple[Key, Any]]:
    """Yield each non-empty strided tensor or array among the named values, with its key."""
    for path, leaf in named.items():
        for step, part in stored_arrays(leaf).items():
            if 0 not in part.shape and getattr(part, "layout", torch.strided) == torch.strided:
                yield Key(check, call, path + step), part


class LayoutWatch:
    """Records the layouts of the outputs of one pass, without keeping any output alive."""

    def __init__(self, workload_tensors: WorkloadTensors) -> None:
        self._workload_tensors = workload_tensors
        self._earlier: dict[StorageWeakRef, list[tuple[Key, _Extent]]] = {}
        self.layouts: dict[Key, Layout] = {}

    def _state(self, in_a_cuda_graph: bool) -> dict[str, Any]:
        """Return the state that an output may share memory with."""
        if in_a_cuda_graph:
            return self._workload_tensors.declared_state()
        return self._workload_tensors.weights()

    def add(self, index: int, output: Any, *, in_a_cuda_graph: bool) -> None:
        """Record the layouts of one call's output.

        A CUDA graph writes to the same buffers on each replay. So inside one, overlaps with earlier calls' outputs and
        with undeclared state are ignored.
        """
        workload_tensors = self._workload_tensors
        leaves = dict(trees.leaves(output, "output"))
        outputs = [(key, part, _Extent(part)) for key, part in _arrays("layout", index, leaves)]
        if not outputs:
            return
        state = self._state(in_a_cuda_graph)
        held = (*_arrays("layout", index, workload_tensors.input_leaves(index)), *_arrays("layout", END, state))
        others = [(key, _Extent(part)) for key, part in held] + [(key, extent) for key, _, extent in outputs]
        for key, part, extent in outputs:
            earlier = []
            if isinstance(part, torch.Tensor) and not in_a_cuda_graph:
                same_storage = self._earlier.setdefault(StorageWeakRef(part.untyped_storage()), [])
                earlier = [entry for entry in same_storage if entry[0].call != index][-len(outputs) :]
                same_storage.append((key, extent))
            shares = tuple(name for name, other in (*others, *earlier) if name != key and extent.overlaps(other))
            strides = tuple(stride // part.itemsize for stride in extent.strides)
            requires_grad = getattr(leaves.get(key.path), "requires_grad", False)
            self.layouts[key] = Layout(tuple(part.shape), strides, part.itemsize, requires_grad, shares)


def _new_alias(key: Key, ours: Layout, theirs: Layout, eager: dict[Key, Layout]) -> Key | None:
    """Return a value that the output shares memory with when compiled (`ours`) but not in eager (`theirs`).

    State may have other names in a build that wraps its model, so all state is treated as interchangeable.
    """
    shares_state = any(alias.call == END for alias in theirs.shares)
    for partner in ours.shares:
        is_output = partner.path.startswith("output")
        reported_there = is_output and partner.call == key.call and partner > key
        if partner in theirs.shares or reported_there or (is_output and partner not in eager):
            continue
        if not (partner.call == END and shares_state):
            return partner
    return None


def _same_but_for_padding(ours: Layout, theirs: Layout) -> bool:
    """Whether the compiled strides (`ours`) equal eager's (`theirs`), apart from padded rows.

    Inductor pads a row to an aligned length if it finds that faster, so the padding can come and go between runs.
    """
    pairs = sorted(
        (eager, compiled)
        for compiled, eager, length in zip(ours.strides, theirs.strides, ours.shape, strict=True)
        if length > 1
    )
    differing = [(eager, compiled) for eager, compiled in pairs if compiled != eager]
    if not differing:
        return True
    row, padded = differing[0]
    alignment = max(1, _PRODUCT_ALIGNMENT_BYTES // ours.itemsize)
    aligned = padded == math.ceil(row / alignment) * alignment
    small = aligned or 0 < padded - row <= min(_PADDING_ELEMENTS, _PADDING_SHARE * row)
    return small and all(compiled * row == eager * padded for eager, compiled in pairs if eager >= row)


def differences(compiled: dict[Key, Layout], eager: dict[Key, Layout], pass_index: int) -> Iterator[Difference]:
    """Yield the outputs whose aliasing, strides or `requires_grad` differ from eager's."""
    for key, eager_layout in eager.items():
        compiled_layout = compiled.get(key)
        if compiled_layout is None or compiled_layout.shape != eager_layout.shape:
            continue  # the `numerics` check reports this
        place = key.place(pass_index)
        partner = _new_alias(key, compiled_layout, eager_layout, eager)
        if partner:
            yield Difference(place=place, kind="aliased", partner=partner.place())
        if not _same_but_for_padding(compiled_layout, eager_layout):
            forms = str(compiled_layout.strides), str(eager_layout.strides)
            yield Difference(place=place, kind="strides", compiled_form=forms[0], eager_form=forms[1])
        if compiled_layout.requires_grad != eager_layout.requires_grad:
            forms = str(compiled_layout.requires_grad), str(eager_layout.requires_grad)
            yield Difference(place=place, kind="requires_grad", compiled_form=forms[0], eager_form=forms[1])
