"""Runs a workload's calls. Every pass that a probe measures goes through this module."""

import copy
import itertools
import random
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compile_gate.declare import Call, Do, Workload
from compile_gate.torch_compat import parallelism, tensors
from compile_gate.torch_compat.patches import replace
from compile_gate.worker.workload import chunks, trees
from compile_gate.worker.workload.generators import Generators
from compile_gate.worker.workload.restore import Restorer
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

SEED = 0  # for the factory
RECORDED_PASS_SEED = 1  # another one, so that a pass does not draw the numbers that the factory drew


class WorkloadError(Exception):
    """The user's factory or calls raised; the cause says what."""


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seed_new_generators(undo: ExitStack) -> None:
    """Make unseeded numpy generators follow the gate's seed, so that every build gets the same numbers."""
    replace(undo, np.random.bit_generator, "randbits", random.getrandbits)


@contextmanager
def seeds_kept() -> Iterator[None]:
    """Restore the random state of Python, numpy and torch on exit."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        with torch.random.fork_rng(range(gpus)):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _unnamed_leaves(outputs: list[torch.Tensor], known: set[int]) -> dict[str, torch.Tensor]:
    """Return the leaves of the outputs' autograd graph that are not `known`, each named by its shape and digest."""
    found = {}
    seen = set()
    nodes: list[Any] = [output.grad_fn for output in outputs]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        nodes += [child for child, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, torch.Tensor) and id(leaf) not in known:
            found[f"tensor{tensors.shape_of(leaf)}#{chunks.digest(leaf)[:8]}"] = leaf
    return found


class Driver:
    """Runs passes of one workload through `function`, which is its `fn`, compiled or not."""

    def __init__(self, workload: Workload, function: Callable[..., Any], device: torch.device, folder: Path) -> None:
        self.workload = workload
        self.device = device
        self._function = function
        self._folder = folder
        self.workload_tensors = WorkloadTensors(workload)
        self.calls = self.workload_tensors.calls
        self._fresh = True
        self._cotangents: dict[tuple[object, ...], torch.Tensor] = {}
        self._own_backward: set[int] = set()
        self.unnamed: dict[str, torch.Tensor] = {}
        self._generators = Generators(self.workload_tensors.roots | self.workload_tensors.inputs[-1])
        self.remember_start()

    def remember_start(self) -> None:
        """Save the current state, inputs and gradients as the start of every pass."""
        self.restorer = Restorer(self.workload_tensors, self.workload.grad, self.device, self._folder)
        self._leaves = [
            tensor for tensor in self.workload_tensors.all_tensors() if tensor.requires_grad and tensor.is_leaf
        ]
        self._start_grads = [(leaf, leaf.grad, leaf.grad.clone()) for leaf in self._leaves if leaf.grad is not None]

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @property
    def has_given_gradients(self) -> bool:
        """Whether the factory set gradients, as for a workload that is only an optimizer's step."""
        return bool(self._start_grads)

    def _restore(self, values_only: bool = False) -> None:
        busy = self.restorer.restore(values_only=values_only)
        if self.workload.grad:
            for leaf in self._leaves:
                leaf.grad = None
        for leaf, grad, saved in self._start_grads:
            if grad.requires_grad:
                leaf.grad = grad.detach().copy_(saved)
            else:
                leaf.grad = grad.copy_(saved)
        if self.workload.reset:
            self._untimed(self.workload.reset)
        elif busy or self._start_grads:
            self.synchronize()

    def rewind(self) -> None:
        """Restore the workload to how it was found, for another driver or for its owner.

        Only here do its own generators go back. Between passes they go on, so that frozen random numbers show.
        """
        self._generators.restore()
        self.restorer.learn()
        with torch.no_grad():
            self._restore()
        self.restorer.drop_new_optimizer_state()

    def _untimed(self, action: Callable[[], object]) -> None:
        """Run one of the user's actions eagerly, and wait until the device has finished it."""
        try:
            with torch.compiler.set_stance("force_eager"):
                action()
        except Exception as error:
            raise WorkloadError from error
        self.synchronize()  # otherwise this work would overlap the next call's launches and hide their cost

    def one_pass(self, seed: int | None = None, *, values_only: bool = False) -> Generator[int, None, None]:
        """Restore the start, run the `Do`s, and yield the index of each call for the caller to `invoke`.

        With `values_only`, the attributes and containers of the workload's own objects stay as the last pass left them.
        """
        with torch.set_grad_enabled(self.workload.grad):
            is_first = self._fresh
            self._fresh = False
            if not is_first:
                self._restore(values_only)
            if seed is not None:
                seed_everything(seed)
            index = 0
            for step in self.workload_tensors.steps:
                if isinstance(step, Do):
                    with self.restorer.watching_action() if is_first else nullcontext():
                        self._untimed(step.action)
                    continue
                if self.device.type == "cuda":
                    torch.compiler.cudagraph_mark_step_begin()
                yield index
                index += 1

    @contextmanager
    def pass_until(self, last: int, seed: int | None = None) -> Iterator[Iterator[int]]:
        """Begin a pass that ends with the call `last`. Its grad mode holds until the block is left."""
        with closing(self.one_pass(seed)) as indexes:
            yield itertools.islice(indexes, last + 1)

    def with_call(self, index: int, call: Call, workload: Workload) -> "Driver":
        """Return a driver that makes this call in place of a declared one, in the modes of `workload`.

        It serves for that one call. This driver learns nothing from it, and still has to restore the state.
        """
        other = copy.copy(self)
        other.workload = workload
        other.workload_tensors = self.workload_tensors.with_call(index, call)
        other.calls = other.workload_tensors.calls
        inputs = other.workload_tensors.input_tensors(index).values()
        leaves = [*self._leaves, *(tensor for tensor in inputs if tensor.requires_grad and tensor.is_leaf)]
        other._leaves = list({id(leaf): leaf for leaf in leaves}.values())
        other._cotangents = dict(self._cotangents)
        other._own_backward = set(self._own_backward)
        other.unnamed = dict(self.unnamed)
        return other

    def forward(self, index: int) -> Any:
        call = self.calls[index]
        try:
            if self.workload.context is None:
                return self._function(*call.args, **call.kwargs)
            with self.workload.context():
                return self._function(*call.args, **call.kwargs)
        except Exception as error:
            raise WorkloadError from error

    def invoke(self, index: int) -> Any:
        """Run one call, and its backward if the workload has gradients. Return the call's output."""
        output = self.forward(index)
        if self.workload.grad:
            self.backward(index, output)
        return output

    def plain_pass(self) -> None:
        """Make one pass without seeding or recording."""
        for index in self.one_pass():
            self.invoke(index)

    @property
    def has_own_backward(self) -> bool:
        """Whether any call runs the backward itself."""
        return bool(self._own_backward)

    def ran_own_backward(self, index: int) -> None:
        """Note that this call runs the backward itself, so that the gate does not run another."""
        self._own_backward.add(index)

    def _cotangent(self, path: str, output: torch.Tensor) -> torch.Tensor:
        """Return the gradient to backpropagate from an output, which is pseudo-random and the same in every build."""
        key = (path, output.shape, output.dtype, output.device)
        if key not in self._cotangents:
            # Sixteenths are exact in every dtype, so the float64 reference gets the same numbers. None is near
            # zero, which would switch a scalar loss off.
            sixteenths = np.random.default_rng(zlib.crc32(path.encode())).integers(-24, 24, output.numel(), np.int8)
            sixteenths += np.where(sixteenths < 0, -8, 8).astype(np.int8)
            self._cotangents[key] = torch.from_numpy(sixteenths).to(output.device, output.dtype).view(output.shape) / 16
        return self._cotangents[key]

    def backward(
        self, index: int, output: Any, *, explore: bool = False, call_took_gradients: bool = False
    ) -> dict[int, torch.Tensor | None] | None:
        """Backpropagate unless the call did, and return the gradients by leaf id. Each `.grad` stays as it was.

        With `explore`, find the leaves that have no name, and find out whether the call has used up its graph.
        `call_took_gradients` says that the call itself took gradients, as with `torch.autograd.grad`.
        """
        if index in self._own_backward:
            return None
        roots = [
            (path + step, part)
            for path, tensor in trees.tensors(output)
            if tensor.requires_grad
            for step, part in tensors.differentiable_parts(tensor).items()
        ]
        if not roots:
            return None
        outputs = [tensor for _, tensor in roots]
        if explore:
            found = _unnamed_leaves(outputs, {id(leaf) for leaf in self._leaves} | parallelism.gathered_ids())
            self.unnamed |= found
            self._leaves += found.values()
        saved_grads = [(leaf, leaf.grad) for leaf in self._leaves]
        for leaf, grad in saved_grads:
            if grad is not None:
                leaf.grad = None
        try:
            torch.autograd.backward(outputs, [self._cotangent(path, tensor) for path, tensor in roots])
            return {id(leaf): leaf.grad for leaf in self._leaves}
        except Exception as error:
            freed = "backward through the graph a second time" in str(error)
            stepped = call_took_gradients and "modified by an inplace operation" in str(error)
            if explore and (freed or stepped):
                self.ran_own_backward(index)
                return None
            raise WorkloadError from error
        finally:
            for leaf, grad in saved_grads:
                leaf.grad = grad
