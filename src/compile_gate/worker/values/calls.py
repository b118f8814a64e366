"""Runs one call so that its output and gradients can be read, whether the call or the gate runs the backward."""

import copy
import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from compile_gate.declare import Workload
from compile_gate.system import debug_log
from compile_gate.torch_compat import parallelism, tensors
from compile_gate.worker.values.recording import TensorSummary
from compile_gate.worker.workload import trees
from compile_gate.worker.workload.driver import Driver, WorkloadError

Gradient = torch.Tensor | dict[str, TensorSummary] | None


def detached(output: Any, *, clone: bool) -> Any:
    """Return a copy of an output with its tensors detached, to pass to the user's own functions.

    With `clone`, the tensors are copied too, so that the next call cannot overwrite them.
    """
    try:
        found = [tensor for _, tensor in trees.tensors(output)]
        copies = {id(tensor): tensor.detach().clone() if clone else tensor.detach() for tensor in found}
        for tensor in found:
            if type(tensor) is torch.Tensor:
                public = {name: value for name, value in vars(tensor).items() if not name.startswith("_")}
                vars(copies[id(tensor)]).update(copy.deepcopy(public, copies))
        return copy.deepcopy(output, copies)
    except Exception:  # it holds something that cannot be copied, such as a generator
        debug_log.note_error("copying an output")
        return output


def picked(workload: Workload, output: Any) -> Any:
    """Return the part of an output that is compared: what the workload's `compare` selects, or else all of it."""
    try:
        if not workload.compare:
            return output
        return workload.compare(detached(output, clone=False))
    except Exception as error:
        raise WorkloadError from error


def leaves_of(driver: Driver, index: int) -> dict[str, torch.Tensor]:
    """Return the named tensors that can get a gradient in this call."""
    if not driver.workload.grad:
        return {}
    named = driver.workload_tensors.weights() | driver.workload_tensors.input_tensors(index)
    return {path: leaf for path, leaf in named.items() if leaf.requires_grad and leaf.is_leaf}


@dataclass
class WatchedCall:
    """One call, timed and with hooks that catch its gradients. Call `forward`, and then `backward`.

    `condense` summarises a gradient that arrives during the call. It returns each dense part by the suffix of its path.
    """

    driver: Driver
    index: int
    leaves: dict[str, torch.Tensor]
    condense: Callable[[torch.Tensor], dict[str, TensorSummary]]
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self.arrived: dict[int, dict[str, TensorSummary]] = {}
        self._shards = parallelism.shard_ids()

    def _on_gradient(self, key: int, grad: torch.Tensor | None) -> None:
        if grad is not None and not (grad.is_cuda and torch.cuda.is_current_stream_capturing()):
            earlier = self.arrived.get(key, {})
            with tensors.unobserved():
                parts = self.condense(grad)
                self.arrived[key] = {
                    suffix: earlier[suffix] + part if suffix in earlier else part for suffix, part in parts.items()
                }

    def _on_backward(self, leaf: torch.Tensor) -> None:
        self.driver.ran_own_backward(self.index)
        if id(leaf) in self._shards:  # FSDP2 sets their gradients itself, so no other hook sees those
            self.arrived.pop(id(leaf), None)
            self._on_gradient(id(leaf), leaf.grad)

    def forward(self) -> Any:
        # `torch.autograd.grad` fires the first hook too, but only a real backward accumulates into `.grad`.
        on_any = torch.compiler.disable(self._on_gradient)
        on_backward = torch.compiler.disable(self._on_backward)
        with ExitStack() as hooks:
            for leaf in self.leaves.values():
                hooks.callback(leaf.register_hook(functools.partial(on_any, id(leaf))).remove)
                hooks.callback(leaf.register_post_accumulate_grad_hook(on_backward).remove)
            return self._timed(lambda: self.driver.forward(self.index))

    def backward(self, output: Any) -> tuple[dict[str, Gradient], bool]:
        """Return the gradient of each leaf, and whether it was the gate that ran the backward."""
        driver = self.driver
        found = None
        if driver.workload.grad:
            call_took_gradients = bool(self.arrived)
            found = self._timed(
                lambda: driver.backward(self.index, output, explore=True, call_took_gradients=call_took_gradients)
            )
        by_the_gate = found is not None
        by_id = self.arrived if found is None else found
        leaves = self.leaves | driver.unnamed
        return {path: by_id.get(id(leaf)) for path, leaf in leaves.items()}, by_the_gate

    def _timed(self, action: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        result = action()
        self.driver.synchronize()
        self.seconds += time.perf_counter() - began
        return result
