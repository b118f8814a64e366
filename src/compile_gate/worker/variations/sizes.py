"""Chooses the other sizes to try for one call, from the graphs that it runs."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch

from compile_gate.schema.variations import Edit, Variation
from compile_gate.torch_compat.graph_shapes import DynamicSize, GraphRun, ValueShape
from compile_gate.worker.variations import contents

# Limits are counts and not times, so that every machine tries the same sizes. These are the elements that the graphs
# of the largest variation may compute: tens of milliseconds on a CPU, and on a GPU about a gigabyte.
_ELEMENTS = {"cpu": 2**22, "cuda": 2**28}
_DEEP_FACTOR = 8
_LARGEST = {"cpu": 2**12 + 1, "cuda": 2**14 + 1}
_LEAST_GROWTH = 1.5  # a call that is over the limit by itself may still grow by this factor
# For a call, over all its dimensions. Each costs a call in both builds, so a whole model gets fewer than a layer.
_MAX_SIZES, _MAX_SIZES_OF_A_MODEL = 12, 6
_VALUES_OF_A_LAYER = 50
_BACKWARD_FACTOR = 3  # a backward computes about twice as much as its forward
_MAX_DIMENSIONS = 4
# Just past, just before and at the widths of vectors and tiles, the most telling first.
_TILE_SIZES = (17, 65, 129, 16, 63, 33, 64, 128, 15, 257, 1025)
# Inductor unrolls a reduction of under 8 elements, keeps up to 1,024 in registers, and sums over 4,096 in chunks on a
# CPU. On a GPU it splits one of over 8,192.
_STRATEGY_SIZES = (7, 1025, 4097, 8193)


@dataclasses.dataclass(frozen=True)
class _Dimension:
    """The dimensions of a call's tensors that change together, as a variation that still has the declared size."""

    declared: Variation
    dynamic: list[DynamicSize]  # the symbols that have this size, of which there are none if it is static
    can_grow: bool

    @property
    def size(self) -> int:
        return self.declared.declared_size

    def at(self, size: int) -> Variation:
        return dataclasses.replace(self.declared, size=size)


class Sizes:
    """The dimensions of one call's tensors. Those of equal size are taken to be tied, unless a graph fixes one."""

    def __init__(
        self, call: int, tensors: dict[str, torch.Tensor], runs: Sequence[GraphRun], device: str, *, grad: bool = False
    ) -> None:
        self._grad = grad
        self._call = call
        self._tensors = tensors
        self._device = "cuda" if device == "cuda" else "cpu"
        self._shapes: Counter[ValueShape] = Counter()
        self._shapes.update(ValueShape(tuple(tensor.shape), False) for tensor in tensors.values())
        self._static: set[tuple[int, int]] = set()
        self._tied: dict[tuple[int, int], tuple[int, int]] = {}  # the size that a dimension follows, and its slope
        self._dynamic: list[DynamicSize] = []
        for shapes, count in Counter(run.shapes for run in runs).items():
            run = next(run for run in runs if run.shapes is shapes)
            self._dynamic += run.dynamic_sizes()
            self._shapes.update({shape: count * values for shape, values in run.value_shapes().items()})
            for dim in run.input_dims():
                if dim.base is None:
                    self._static.add((dim.tensor_id, dim.dim))
                else:
                    self._tied[dim.tensor_id, dim.dim] = (dim.base, dim.slope)
        # A kernel leaves the rows beyond its last offset unwritten. So offsets keep their number, and still reach the
        # end of their dimension.
        lengths = {length for tensor in tensors.values() for length in tensor.shape}
        ends = {path: contents.end_of_offsets(tensor) for path, tensor in tensors.items()}
        self._offsets = {path: end for path, end in ends.items() if end in lengths}
        self._dimensions = self._find_dimensions()

    def _find_dimensions(self) -> list[_Dimension]:
        """Return the dimensions, the dynamic ones first."""
        dynamic_values = {size.value for size in self._dynamic}
        members: dict[tuple[int, bool], list[tuple[str, int, int]]] = {}
        for path, tensor in self._tensors.items():
            for dim, length in enumerate(tensor.shape):
                size, slope = self._tied.get((id(tensor), dim), (length, 1))
                is_fixed = (id(tensor), dim) in self._static and (id(tensor), dim) not in self._tied
                if length:
                    members.setdefault((size, size in dynamic_values and not is_fixed), []).append((path, dim, slope))
        dimensions = [
            self._dimension(size, is_dynamic, found)
            for (size, is_dynamic), found in members.items()
            if not any(path in self._offsets for path, _, _ in found)
        ]
        return sorted(dimensions, key=lambda dimension: not dimension.dynamic)[:_MAX_DIMENSIONS]

    def _dimension(self, size: int, is_dynamic: bool, members: list[tuple[str, int, int]]) -> _Dimension:
        edits = []
        for path, dim, slope in members:
            length = self._tensors[path].shape[dim]
            operation = contents.way_to_extend(self._tensors[path], dim)
            offset = length - slope * size
            edits.append(Edit(path=path, operation=operation, dims=(dim,), length=length, slope=slope, offset=offset))
        # No way to extend a causal mask keeps it one.
        stretched = [edit.path for edit in edits if edit.operation == "repeat_interleave"]
        can_grow = len(stretched) == len(set(stretched)) and size not in self._offsets.values()
        ranges = {edit.path for edit in edits if edit.operation == "count_on"}
        for path, tensor in self._tensors.items():
            clamp = contents.within_length(path, tensor, size)
            if clamp and path not in ranges:
                edits.append(clamp)
        dynamic = [symbol for symbol in self._dynamic if is_dynamic and symbol.value == size]
        step = math.lcm(*(symbol.step for symbol in dynamic))
        declared = Variation(
            kind="size", call=self._call, edits=tuple(edits), size=size, declared_size=size, size_step=step
        )
        return _Dimension(declared, dynamic, can_grow)

    def _elements(self, dimension: _Dimension, size: int) -> float:
        forward = sum(count * shape.elements(dimension.size, size) for shape, count in self._shapes.items())
        return _BACKWARD_FACTOR * forward if self._grad else forward

    def _limit(self, dimension: _Dimension, factor: int) -> float:
        """Return the most elements that one variation may compute."""
        return max(factor * _ELEMENTS[self._device], _LEAST_GROWTH * self._elements(dimension, dimension.size))

    def _largest(self, dimension: _Dimension, factor: int) -> int:
        """Return the largest size within the limits that is one more than a power of two, or else the declared one."""
        size = factor * (_LARGEST[self._device] - 1)
        while dimension.can_grow and size >= dimension.size:
            if self._elements(dimension, size + 1) <= self._limit(dimension, factor):
                return size + 1
            size //= 2
        return dimension.size

    def _wanted(self, dimension: _Dimension, factor: int) -> Iterator[int]:
        """Yield the sizes of a dynamic dimension, the most telling first."""
        boundaries = sorted({boundary for symbol in dimension.dynamic for boundary in symbol.boundaries})
        largest = self._largest(dimension, factor)
        step = dimension.declared.size_step
        odd = dimension.size + 1 + dimension.size % 2
        sides = [side for boundary in boundaries for side in (boundary, boundary + 1)]
        for size in (2, largest, odd, *sides, 3, *_TILE_SIZES):
            below = size - (size - dimension.size) % step
            for nearest in sorted({below, below if below == size else below + step}):
                fits = nearest < dimension.size or (dimension.can_grow and nearest <= max(largest, odd))
                if nearest > 1 and fits and nearest != dimension.size:
                    yield nearest

    def _affordable(self, variations: Iterable[tuple[_Dimension, int]]) -> Iterator[Variation]:
        """Yield the variations as long as they compute no more in all than three of the largest."""
        spent = 0.0
        for dimension, size in variations:
            elements = self._elements(dimension, size)
            if spent + elements <= 3 * self._limit(dimension, 1):
                spent += elements
                yield dimension.at(size)

    def without_compiling(self) -> list[Variation]:
        """Return the variations that the graphs may accept as they are.

        A static dimension gets one less, and a dynamic one also the size 1. The guards refuse those at once unless they
        were dropped or the size is unbacked.
        """
        in_turn = itertools.zip_longest(
            *(
                [(dimension, size) for size in dict.fromkeys(self._wanted(dimension, 1))]
                for dimension in self._dimensions
                if dimension.dynamic
            )
        )
        wanted = filter(None, itertools.chain.from_iterable(in_turn))
        most = _MAX_SIZES if self._shapes.total() <= _VALUES_OF_A_LAYER else _MAX_SIZES_OF_A_MODEL
        variations = list(itertools.islice(self._affordable(wanted), most))
        for dimension in self._dimensions:
            if dimension.size > 1:
                variations.append(dimension.at(1 if dimension.dynamic else dimension.size - 1))
        return variations

    def with_compiling(self) -> Iterator[Variation]:
        """Yield the sizes 0 and 1, a second size that makes the graphs dynamic, and then the sizes of those graphs."""
        for dimension in self._dimensions:
            compiling = dataclasses.replace(dimension.declared, compiles=True, size_step=1)
            dimension = dataclasses.replace(dimension, declared=compiling)
            largest = self._largest(dimension, _DEEP_FACTOR)
            yield from (dimension.at(size) for size in (0, 1) if size != dimension.size)
            doubled = 2 * dimension.size
            second = dimension.at(doubled if doubled <= largest else max(2, dimension.size // 2))
            yield second
            later = {*self._wanted(dimension, _DEEP_FACTOR), *(size for size in _STRATEGY_SIZES if size <= largest)}
            for size in sorted(later - {1, dimension.size, second.size}):
                yield dataclasses.replace(dimension.at(size), after=(second,))
            # A graph is tuned for the size at which it is compiled, so a large one has to come first too.
            if largest > doubled:
                yield dimension.at(largest)
