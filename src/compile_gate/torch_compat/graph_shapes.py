"""Reads from a graph which sizes are dynamic, how they are tied, where its guards end, and how large its values are."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

# A guard on a larger size, such as Inductor's on 32-bit indices, lies beyond any variation.
_LARGEST_BOUNDARY = 2**16
_LARGEST_STEP = 128
_MAX_GUARDS = 64  # for each size. Evaluating one takes up to a millisecond.
# These operators compare each position with every other, which their results' shapes do not show.
_QUADRATIC_OPERATORS = ("attention", "transformer")


@dataclass(frozen=True)
class DynamicSize:
    """A size that a graph takes as a symbol, with its value in one call."""

    value: int
    boundaries: tuple[int, ...]  # a guard holds for one of these sizes and not for the next, or the other way round
    step: int  # the guards accept only sizes that lie a multiple of this from `value`


@dataclass(frozen=True)
class InputDim:
    """One dimension of a graph's input. A dynamic one is `slope` times the size `base`, plus a constant."""

    tensor_id: int
    dim: int
    base: int | None = None
    slope: int = 1


@dataclass(frozen=True)
class ValueShape:
    """The shape of values that a graph computes in one call."""

    dims: tuple[int, ...]
    is_quadratic: bool

    def elements(self, size: int, new_size: int) -> float:
        """Estimate, on the high side, how many elements it takes once every dimension of `size` has `new_size`."""
        power = sum(dim == size for dim in self.dims) + 2 * sum(dim == size * size > 1 for dim in self.dims)
        growth = new_size / max(size, 1)
        return float(math.prod(self.dims) * growth ** (max(power, 1) + self.is_quadratic))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that this one is a view of, whose sizes a dynamic graph guards too, or None."""
    return tensor._base


def _expression(size: Any) -> Any:
    """Return a size as an int, or as a sympy expression if it is still dynamic."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def _sizes_of(value: Any) -> tuple[Any, ...]:
    """Return the sizes of a plain tensor, an integer as a single size, and nothing for any other value."""
    sizes: tuple[Any, ...] = ()
    if isinstance(value, torch.Tensor) and not value.is_nested:
        sizes = tuple(value.shape)
    elif type(value) in (int, torch.SymInt):
        sizes = (value,)
    is_ragged = any(isinstance(size, torch.SymInt) and size.node.is_nested_int() for size in sizes)
    return () if is_ragged else sizes


def _last_before_change(holds: Callable[[int], bool]) -> int | None:
    """Return a size after which a guard's answer changes, or None if it is the same at both ends."""
    low, high = 2, _LARGEST_BOUNDARY
    at_low = holds(low)
    if holds(high) == at_low:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        if holds(middle) == at_low:
            low = middle
        else:
            high = middle
    return low


class GraphShapes:
    """The shapes of one graph. Create it before the graph goes to its backend, which may change the graph."""

    def __init__(self, module: fx.GraphModule, nodes: Sequence[fx.Node], *, is_exported: bool = False) -> None:
        meta_key = "val" if is_exported else "example_value"
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.inputs = [_sizes_of(node.meta.get(meta_key)) for node in placeholders]
        self.values: Counter[tuple[tuple[Any, ...], bool]] = Counter()
        for node in nodes:
            value = node.meta.get(meta_key)
            if isinstance(value, tuple) and value:
                value = value[0]
            if isinstance(value, torch.Tensor):
                name = getattr(node.target, "__name__", "")
                is_quadratic = any(word in name for word in _QUADRATIC_OPERATORS)
                self.values[tuple(map(_expression, _sizes_of(value))), is_quadratic] += 1


class GraphRun:
    """One run of a graph, whose real inputs give each symbol its value."""

    def __init__(self, shapes: GraphShapes, inputs: Sequence[Any]) -> None:
        self.shapes = shapes
        self._shape_env: Any = None
        self._values: dict[Any, Any] = {}  # by symbol
        self._dims: list[tuple[int, int, Any]] = []
        for sizes, given in zip(shapes.inputs, inputs, strict=False):
            for dim, (size, real) in enumerate(zip(sizes, _sizes_of(given), strict=False)):
                expression = _expression(size)
                if isinstance(given, torch.Tensor):
                    self._dims.append((id(given), dim, expression))
                if not isinstance(expression, int):
                    self._shape_env = size.node.shape_env
                    self._bind(expression, real)

    def _bind(self, expression: Any, real: int) -> None:
        """Give a symbol its value, if the expression is linear in just that symbol."""
        line = self._line(expression)
        if line:
            symbol, slope, offset = line
            self._values.setdefault(symbol, (real - offset) // slope)

    @staticmethod
    def _line(expression: Any) -> tuple[Any, int, int] | None:
        """Return the symbol, slope and offset of an expression such as `2 * s + 1`, or None for any other form."""
        if isinstance(expression, int):
            return None
        offset, term = expression.as_coeff_Add()
        slope, symbol = term.as_coeff_Mul()
        if not symbol.is_Symbol or not slope.is_Integer or not offset.is_Integer:
            return None
        return symbol, int(slope), int(offset)

    def input_dims(self) -> Iterator[InputDim]:
        """Yield each dimension of the inputs that is static, or linear in one size."""
        for tensor_id, dim, expression in self._dims:
            line = self._line(expression)
            if line:
                yield InputDim(tensor_id, dim, self._values[line[0]], line[1])
            elif isinstance(expression, int):
                yield InputDim(tensor_id, dim)

    def _evaluated(self, expression: Any, values: dict[Any, int]) -> Any:
        import sympy  # type: ignore[import-untyped]  # torch depends on it

        return expression.xreplace({symbol: sympy.Integer(value) for symbol, value in values.items()})

    def _holds(self, guard: Any, symbol: Any, size: int) -> bool:
        try:
            return bool(self._evaluated(guard, self._values | {symbol: size}))
        except (ArithmeticError, TypeError, AssertionError):  # it has no value there, as after a division by zero
            return False

    @functools.cached_property
    def _guards(self) -> list[Any]:
        """The guards on sizes, including those that the backend added, whose symbols all have a value."""
        guards = dict.fromkeys(self._shape_env.replace(guard.expr) for guard in self._shape_env.guards)
        return [guard for guard in guards if guard.free_symbols <= self._values.keys()]

    def _dynamic_size(self, symbol: Any, value: int) -> DynamicSize:
        guards = [guard for guard in self._guards if symbol in guard.free_symbols][:_MAX_GUARDS]
        equalities = [guard for guard in guards if getattr(guard, "rel_op", "") == "=="]
        boundaries = set()
        for guard in guards:
            if getattr(guard, "rel_op", "") not in ("==", "!="):
                boundaries.add(_last_before_change(functools.partial(self._holds, guard, symbol)))
        allowed = self._shape_env.var_to_range.get(symbol)
        if allowed is not None:
            ends = (allowed.lower - 1, allowed.upper)
            boundaries.update(int(end) for end in ends if end.is_Integer and 0 < end < _LARGEST_BOUNDARY)
        steps = range(1, _LARGEST_STEP + 1)
        accepted = (step for step in steps if all(self._holds(guard, symbol, value + step) for guard in equalities))
        return DynamicSize(value, tuple(sorted(filter(None, boundaries))), next(accepted, 1))

    def dynamic_sizes(self) -> list[DynamicSize]:
        return [self._dynamic_size(symbol, value) for symbol, value in self._values.items()]

    def value_shapes(self) -> Counter[ValueShape]:
        """Count the graph's values by their shape in this run. A size that depends on data counts as the largest."""
        largest = max(self._values.values(), default=1)
        counts: Counter[ValueShape] = Counter()
        for (sizes, is_quadratic), count in self.shapes.values.items():
            dims = []
            for size in sizes:
                if not isinstance(size, int):
                    size = self._shape_env.replace(size) if self._shape_env else size
                    size = self._evaluated(size, dict.fromkeys(size.free_symbols, largest) | self._values)
                    size = max(int(size), 0) if size.is_Integer else largest
                dims.append(size)
            counts[ValueShape(tuple(dims), is_quadratic)] += count
        return counts
