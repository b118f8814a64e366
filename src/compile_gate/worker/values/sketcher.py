"""Makes a sketch of a build's outputs that is small enough for a baseline, and that rounding hardly changes.

The sketch holds a few sums of each output's elements, with fixed random signs. The sums are linear, so a change in the
output moves each by about the RMS of the change. Baselines store these numbers, so the way they are computed must not
change.
"""

import dataclasses
import functools
import math
import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from compile_gate.schema.measurement import OTHER_OUTPUTS, WITHOUT_FILLS, Outputs, OutputSketch
from compile_gate.schema.values import rtol_of
from compile_gate.text.quantities import significant
from compile_gate.torch_compat import autograd, tensors
from compile_gate.worker.values import calls
from compile_gate.worker.values import sketch as block_sketch
from compile_gate.worker.values.recording import dtype_name
from compile_gate.worker.workload import chunks, trees
from compile_gate.worker.workload.driver import Driver, seeds_kept

_SUMS = 5  # signed sums for each output
_WIDTH = 4096  # the elements are laid out in rows of this length
_ROWS = 4093  # the signs of the rows repeat after this many
_MAX_NAMED = 4  # outputs with a sketch of their own; the others share one
_MAX_STEPS = 24  # values kept of a scalar output
_DIGITS = 6  # significant digits that are stored
_MASK_FILL = -1e8
_WEIGHT_SAMPLE = 2**14


@functools.cache
def _signs(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the fixed signs of columns and of rows. An element's sign is the product of the two.

    `RandomState` gives the same numbers in every version of numpy.
    """
    signs = torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], (_WIDTH + _ROWS, _SUMS))).to(device)
    return signs[:_WIDTH], signs[_WIDTH:]


def _numeric_parts(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the dense tensors that hold a value's numbers, each with its path suffix."""
    if isinstance(value, torch.Tensor):
        yield from tensors.dense_parts(value).items()
    elif isinstance(value, (np.ndarray, *trees.NUMBERS)) and np.asarray(value).dtype.kind in "biufc":
        yield "", torch.from_numpy(np.array(value))


class _Sums:
    """The signed sums of the tensors that one output holds over the calls of a pass.

    Elements whose magnitude is `largest` or more count as zero.
    """

    def __init__(self, largest: float = math.inf) -> None:
        self._largest = largest
        self.elements = self.tensors = self._rows = 0
        self._totals = torch.zeros(_SUMS + 1, dtype=torch.float64, device="cpu")
        self.steps: list[float] = []
        self.dtype = ""

    def add(self, tensor: torch.Tensor) -> None:
        self.elements += tensor.numel()
        self.tensors += 1
        self.dtype = dtype_name(tensor.dtype)
        if tensor.numel() <= chunks.SMALL:
            tensor = tensor.cpu()
        columns, rows = _signs(tensor.device)
        totals = torch.zeros_like(self._totals, device=tensor.device)
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        for chunk in chunks.flat_chunks(real):
            values = chunk.to(torch.float64).nan_to_num(0, 0, 0).clamp_(max=1e100)
            values.masked_fill_((values < _MASK_FILL) | (values.abs() >= self._largest), 0)
            if tensor.numel() == 1:
                self.steps.append(float(values[0]))
            padding = -len(values) % _WIDTH
            if padding:
                table = torch.nn.functional.pad(values, (0, padding)).view(-1, _WIDTH)
            else:
                table = values.view(-1, _WIDTH)
            numbers = torch.arange(self._rows, self._rows + len(table), device=tensor.device) % _ROWS
            totals[1:] += (table @ columns * rows[numbers]).sum(0)
            totals[0] += values @ values
            self._rows += len(table)
        self._totals += totals.cpu()

    def sketch(self, path: str) -> OutputSketch:
        """Return the sketch. A scalar output keeps its values, from at most `_MAX_STEPS` calls, instead of sums."""
        found = OutputSketch(path=path, dtype=self.dtype, elements=self.elements)
        if len(self.steps) == self.tensors:
            kept = np.unique(np.linspace(0, self.tensors - 1, _MAX_STEPS).round().astype(int))
            return dataclasses.replace(found, steps=tuple(self.steps[index] for index in kept))
        squares, *sums = self._totals.tolist()
        root = math.sqrt(self.elements)
        return dataclasses.replace(found, rms=math.sqrt(squares) / root, sums=tuple(total / root for total in sums))


class _UnmaskedSums:
    """The sums of one output without its large elements, for an output in which a mask's fill values swamp the rest."""

    def __init__(self) -> None:
        self.sums = _Sums(largest=block_sketch.LARGE)
        self._counts = torch.zeros(3, dtype=torch.int64, device="cpu")

    def add(self, tensor: torch.Tensor) -> None:
        self.sums.add(tensor)
        for chunk in chunks.flat_chunks(tensor):
            values = chunk.float()
            self._counts += block_sketch.magnitude_counts(values.masked_fill(values < _MASK_FILL, 0)).cpu()

    @property
    def has_fills(self) -> bool:
        return block_sketch.shows_fills(*self._counts.tolist())


def _size_of(sketch: OutputSketch) -> float:
    """Return the RMS of an output, or for a scalar output the norm of its values over the calls."""
    if sketch.rms:
        return sketch.rms
    return math.hypot(*sketch.steps)


def _merged(sketches: list[OutputSketch]) -> OutputSketch:
    """Merge several sketches into one, in which each has the same weight however large its numbers are."""
    _, row_signs = _signs(torch.device("cpu"))
    signs_by_sketch = np.resize(row_signs.numpy(), (len(sketches), _SUMS))
    log_sizes = []
    sums = np.zeros(_SUMS)
    for sketch, signs in zip(sketches, signs_by_sketch, strict=True):
        size = _size_of(sketch)
        if size:
            log_sizes.append(math.log(size))
        numbers = np.array(sketch.sums)
        if sketch.steps:
            numbers = np.resize(sketch.steps, _SUMS)
        sums += signs * numbers / (size or 1)
    rms = math.exp(np.mean(log_sizes)) if log_sizes else 1.0
    return OutputSketch(
        path=OTHER_OUTPUTS,
        dtype=max((sketch.dtype for sketch in sketches), key=rtol_of),
        elements=sum(sketch.elements for sketch in sketches),
        rms=rms,
        sums=tuple((sums * rms / math.sqrt(len(sketches))).tolist()),
    )


def _rounded(sketch: OutputSketch) -> OutputSketch:
    steps = tuple(significant(number, _DIGITS) for number in sketch.steps)
    sums = tuple(significant(number, _DIGITS) for number in sketch.sums)
    return dataclasses.replace(sketch, steps=steps, sums=sums, rms=significant(sketch.rms, _DIGITS))


def _fingerprint(values: Iterable[tuple[float, Any]], limit: int | None) -> tuple[float, float]:
    """Return two numbers that change if the pattern or the magnitude of any of the weighted values does.

    They do not depend on the names or the order of the values. With `limit`, only about that many elements of each
    tensor are read.
    """
    pattern = size = 0.0
    for weight, value in values:
        if isinstance(value, str):
            pattern += weight * zlib.crc32(value.encode(errors="replace")) / 2**30
        for _, tensor in _numeric_parts(value):
            sums = _Sums()
            if limit:
                stride = (tensor.numel() // limit) | 1  # odd, so that it does not follow one column
                sums.add(tensor.reshape(-1)[::stride])
            else:
                sums.add(tensor)
            if not sums.elements:
                continue
            sketch = sums.sketch("")
            rms = _size_of(sketch)
            if rms:
                numbers = sketch.sums or sketch.steps
                pattern += weight * numbers[0] / rms
                size += weight * math.log(rms)
    return round(pattern, 3), round(size, 3)


def _weighted_inputs(driver: Driver) -> Iterator[tuple[float, Any]]:
    """Yield each input of each call with a weight that differs by call, so that the order of the calls matters."""
    count = len(driver.calls)
    for call in range(count):
        for leaf in driver.workload_tensors.input_leaves(call).values():
            yield 1 + call / count, leaf


def _random_state(device: torch.device) -> bytes:
    """Return the state of torch's generators, and the next number from Python's and from numpy's.

    On a GPU, how far a draw advances the generator depends on the GPU model, which a runner's name fixes.
    """
    cuda = b""
    if device.type == "cuda":
        cuda = torch.cuda.get_rng_state(device).numpy().tobytes()
    return torch.get_rng_state().numpy().tobytes() + cuda + repr((random.random(), np.random.random())).encode()


class OutputSketcher:
    """Sketches the outputs of the first pass, and so must be created before it.

    An exception in the sketching itself is kept, and raised by `result`.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        workload_tensors = driver.workload_tensors
        self._sums: dict[str, _Sums] = {}
        self._unmasked: dict[str, _UnmaskedSums] = {}
        self._losses: list[tuple[float, float]] = []
        self._done = False
        self._draws = ""
        self._error: Exception | None = None
        with self._guarded():
            self._inputs = _fingerprint(_weighted_inputs(driver), None)
            self._weights = _fingerprint(
                ((1, weight) for weight in workload_tensors.weights().values()), _WEIGHT_SAMPLE
            )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with tensors.unobserved():
                yield
        except Exception as error:
            self._error = error

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap a pass, to note its losses and the state of the random generators after it.

        A training step may run its own backward and return no loss, so the loss is read from the backward.
        """
        with ExitStack() as stack:
            if self._driver.workload.grad and not self._done:
                self._losses = stack.enter_context(autograd.noting_objectives())
            yield
        if not self._done:
            with seeds_kept():
                self._draws = f"{zlib.crc32(_random_state(self._driver.device)):08x}"
                self._done = True

    def add(self, output: Any) -> None:
        """Add the output of one call to the sums."""
        if self._done or self._error:
            return
        named = list(trees.leaves(calls.picked(self._driver.workload, output), "output"))
        with self._guarded():
            found = []
            for path, leaf in named:
                found += [(path + step, part) for step, part in _numeric_parts(leaf) if part.numel()]
            if self._driver.has_own_backward and self._losses and all(part.numel() > 1 for _, part in found):
                found.append(("loss", torch.tensor(self._losses[-1][0], dtype=torch.float32, device="cpu")))
            for path, part in found:
                self._sums.setdefault(path, _Sums()).add(part)
                if part.is_floating_point() and part.numel() > 1:
                    self._unmasked.setdefault(path, _UnmaskedSums()).add(part)

    def result(self, coarsest_dtype: str, drew_random: bool) -> Outputs:
        if self._error:
            raise self._error
        sketches = sorted((sums.sketch(path) for path, sums in self._sums.items()), key=lambda sketch: not sketch.steps)
        if len(sketches) > _MAX_NAMED + 1:
            sketches[_MAX_NAMED:] = [_merged(sketches[_MAX_NAMED:])]
        masked = [(path, unmasked.sums) for path, unmasked in self._unmasked.items() if unmasked.has_fills]
        sketches += [sums.sketch(path + WITHOUT_FILLS) for path, sums in masked[:_MAX_NAMED]]
        return Outputs(
            sketches=tuple(map(_rounded, sketches)),
            dtype=coarsest_dtype,
            inputs=self._inputs,
            weights=self._weights,
            draws=self._draws if drew_random else "",
        )
