"""Records every operator of a pass up to one value, with its source line, its inputs and a sketch of its result."""

import math
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compile_gate.schema.sources import Source
from compile_gate.torch_compat import autograd, dispatch, frames, graphs, tensors
from compile_gate.worker import sources
from compile_gate.worker.values import sketch

_SKETCH_NUMBERS = 128


@dataclass
class Mark:
    """A small sketch of a tensor, from which its distance to another tensor can be estimated."""

    shape: tuple[int, ...]
    numbers: torch.Tensor
    nonfinite: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Mark":
        block = max(2, sketch.block_for(tensor.numel(), _SKETCH_NUMBERS))
        if tensor.element_size() == 1:  # float8 has few operators
            tensor = tensor.float()
        numbers = sketch.sketch_of(tensor, block).cpu()
        nonfinite = (~tensor.isfinite()).sum().cpu()
        return cls(tuple(tensor.shape), numbers, nonfinite)

    def distance(self, other: "Mark") -> float:
        """Return the RMS of the difference, as a share of the larger of the two tensors' RMS."""
        if self.shape != other.shape or self.nonfinite != other.nonfinite:
            return math.inf
        ours, theirs = self.numbers.double(), other.numbers.double()
        size = max(float(numbers[:, 1].norm()) for numbers in (ours, theirs))
        if not size:
            return 0.0
        return float((ours[:, 0] - theirs[:, 0]).norm()) / size


@dataclass
class Step:
    """One result of one operator. `inputs` holds the index of the step that produced each tensor argument, or None."""

    source: Source
    backward: bool
    operator: str
    inputs: list[int | None]
    constants: str
    mark: Mark

    @property
    def line(self) -> str:
        return self.source.inside or str(self.source.location)

    @property
    def kind(self) -> tuple[object, ...]:
        """The key by which steps are matched between two builds. Steps with the same key are matched in order."""
        return self.backward, self.source.module, self.line, self.operator, self.mark.shape


@dataclass
class OpTrace:
    """The operators that one pass ran, in order, and the wrong value that they led to."""

    steps: list[Step] = field(default_factory=list)
    detaches: list[Source] = field(default_factory=list)  # where the forward cut a tensor off from its gradient
    end: int | None = None  # the step that gave the wrong value
    end_mark: Mark | None = None


def _plain_tensors(values: list[Any]) -> list[torch.Tensor]:
    """Return the values that are ordinary strided tensors and hold data."""
    found = (value for value in values if type(value) in (torch.Tensor, torch.nn.Parameter))
    return [tensor for tensor in found if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta]


def _in_own_backward_code(frame: FrameType | None) -> bool:
    """Whether a hook or an autograd function is running, and not one of torch's own formulas."""
    while frame is not None and not autograd.runs_a_backward(frame):
        if frames.is_model_code(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


class OpTraceRecorder:
    """Builds an `OpTrace` from the operators that the dispatcher reports to `hear`."""

    def __init__(self, named: sources.Sources, nodes: list[torch.fx.Node]) -> None:
        self.trace = OpTrace()
        self._sources = named
        self._nodes = nodes
        self._made_by = WeakIdKeyDictionary()
        self._written_by: dict[object, int] = {}
        self._forwards: dict[int, Source] = {}

    def _step_of(self, tensor: torch.Tensor) -> int | None:
        """Return the index of the last step that produced the tensor or wrote to its storage, or None."""
        steps = (self._made_by.get(tensor), self._written_by.get(dispatch.storage_of(tensor)))
        return max((step for step in steps if step is not None), default=None)

    def _source(self, backward: int | None) -> Source:
        """Return the running operator's source line. One of torch's backward formulas gets its forward's line."""
        frame = sys._getframe(1)  # its own frame would form a cycle, and keep the callers' tensors alive
        if backward is not None and not self._nodes and not _in_own_backward_code(frame):
            return self._forwards.get(backward, Source())
        stack, module = sources.running(frame)
        node = graphs.source_of(self._nodes[-1]) if self._nodes else None
        source = self._sources.of(stack, module, node)
        if backward is None:
            self._forwards.setdefault(dispatch.last_autograd_node(), source)
        return source

    def hear(self, name: str, arguments: list[Any], results: list[Any], written: list[Any]) -> None:
        """Record one operator call, as a step for each tensor that it returns or writes to."""
        backward = dispatch.running_autograd_node()
        given = _plain_tensors(arguments)
        source = self._source(backward)
        inputs = [self._step_of(tensor) for tensor in given]
        if name.startswith(("detach", "alias", "wait_tensor")):  # torch inserts these itself, so they are not steps
            if given and inputs[0] is not None:
                for result in _plain_tensors(results):
                    self._made_by[result] = inputs[0]
            if name.startswith("detach") and backward is None and given and given[0].requires_grad:
                self.trace.detaches.append(source)
            return
        if "empty" in name:
            return
        constants = repr([argument for argument in arguments if isinstance(argument, (int, float, str, torch.dtype))])
        read = {dispatch.storage_of(tensor) for tensor in given}
        with tensors.unobserved():
            outputs = {id(output): output for output in _plain_tensors(results + written)}
            for number, tensor in enumerate(outputs.values()):
                index = len(self.trace.steps)
                storage = dispatch.storage_of(tensor)
                self._made_by[tensor] = index
                if written or storage not in read:
                    self._written_by[storage] = index
                step = Step(source, backward is not None, f"{name} {number}", inputs, constants, Mark.of(tensor))
                self.trace.steps.append(step)

    def end_at(self, value: object) -> None:
        """Mark `value` as the wrong value, at which the trace ends."""
        for tensor in _plain_tensors([value]):
            with tensors.unobserved():
                self.trace.end = self._step_of(tensor)
                self.trace.end_mark = Mark.of(tensor)
