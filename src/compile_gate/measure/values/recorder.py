"""Making the passes in which a build's outputs, gradients and state are recorded."""

import copy
import functools
import pickle
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compile_gate.measure import blame
from compile_gate.measure.internals import tensors
from compile_gate.measure.machine import matmul_precision
from compile_gate.measure.values import verify
from compile_gate.measure.values.recording import END, Key, Leaf, Recording, Reducer, same, to_leaves
from compile_gate.measure.workload import trees
from compile_gate.measure.workload.driver import SEED, Driver, WorkloadError
from compile_gate.measure.workload.restore import fingerprint, stored_arrays

_MAX_UNLISTED = 5


def _detached(output: Any) -> Any:
    """A copy of an output, with its structure, that the next call cannot overwrite."""
    try:
        found = [tensor for _, tensor in trees.tensors(output)]
        copies = {id(tensor): tensor.detach().clone() for tensor in found}
        for tensor in (tensor for tensor in found if type(tensor) is torch.Tensor):
            public = {name: value for name, value in vars(tensor).items() if not name.startswith("_")}
            vars(copies[id(tensor)]).update(copy.deepcopy(public, copies))
        return copy.deepcopy(output, copies)
    except Exception:  # it holds something that cannot be copied, such as a generator
        return output


def _random_state(device: torch.device) -> object:
    cuda = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return torch.get_rng_state().numpy().tobytes(), cuda, random.getstate(), pickle.dumps(np.random.get_state())


def _uses_tf32(device: torch.device, convolutions: bool) -> bool:
    return device.type == "cuda" and (convolutions or matmul_precision() not in ("highest", "ieee", "none"))


class Recorder:
    """Records the values of `checks`. If the recording itself fails, `problem` says why, and the passes go on."""

    def __init__(self, driver: Driver, checks: frozenset[str], label: str, graph_activity: Callable[[], int]) -> None:
        self._driver, self._label, self._graph_activity = driver, label, graph_activity
        self._checks = checks | ({"numerics"} if "randomness" in checks else set())
        self._recording = Recording(
            has_given_gradients=driver.has_given_gradients, outputs_picked=driver.workload.compare is not None
        )
        self._reduce: Reducer | None = None
        self._before: dict[Key, Any] = {}
        self._unlisted: dict[str, tuple[torch.Tensor, int]] = {}
        self.outputs: list[Any] = []
        self.drew_random = False
        self.found_queue = False
        self.autocasts: set[torch.dtype] = set()
        self.problem: str | None = None
        if checks:
            with self._guarded():
                self._note_start()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, WorkloadError):
                raise
            self.problem, self._checks = blame.probe_failure(error), frozenset()

    def _note_start(self) -> None:
        holdings, recording = self._driver.holdings, self._recording
        for index in (END, *range(len(self._driver.calls))):
            self._before |= self._watched(index)
        recording.watched = set(self._before)
        held = {key: leaf for key, leaf in self._before.items() if isinstance(leaf, torch.Tensor)}
        recording.start = {key: fingerprint(leaf) for key, leaf in held.items()}
        self._note_weights()
        for key in recording.weights if "state" in self._checks else ():
            if count := sum(int((part != part).sum()) for part in tensors.dense_parts(held[key]).values()):
                recording.nans_at_start[key] = count
        listed = {id(leaf) for leaf in holdings.state_leaves().values()}
        others = {path: tensor for path, tensor in holdings.weights().items() if id(tensor) not in listed}
        self._unlisted = {path: (tensor, tensors.writes_to(tensor)) for path, tensor in others.items()}

    def _note_weights(self) -> None:
        holdings = self._driver.holdings
        weights = holdings.weight_ids()
        for path, leaf in holdings.state_leaves().items():
            if id(leaf) in weights:
                self._recording.weights |= {Key("state", END, path + step) for step in stored_arrays(leaf)}

    def _watched(self, index: int) -> dict[Key, Any]:
        """The state, or the inputs of one call. A tensor that is made of several is watched through its parts."""
        holdings = self._driver.holdings
        leaves = holdings.state_leaves() if index == END else holdings.input_leaves(index)
        return {
            Key("state", index, path + step): part
            for path, leaf in leaves.items()
            if not isinstance(leaf, trees.Opaque)
            for step, part in (stored_arrays(leaf) or {"": leaf}).items()
        }

    def _changed_state(self, index: int) -> dict[Key, Leaf]:
        changed: dict[Key, Leaf] = {}
        restorer = self._driver.restorer
        for key, now in self._watched(index).items() if "state" in self._checks else ():
            before = self._before.get(key, self)
            if isinstance(now, (torch.Tensor, np.ndarray)):
                if now is before and restorer.untouched(now):
                    continue
            elif type(now) is type(before) and now == before:
                continue
            changed.update(to_leaves(key, now, self._reduce))
            if key in self._before and key not in self._recording.initial:
                saved = restorer.initial(before)
                self._recording.initial.update(to_leaves(key, before if saved is None else saved))
        return changed

    def _call(self, index: int) -> tuple[Any, dict[str, torch.Tensor | None], float]:
        """Run one call, and return its output, the gradient of each leaf, and the seconds that it took."""
        driver = self._driver
        named = (driver.holdings.weights() | driver.holdings.input_tensors(index)) if driver.workload.grad else {}
        named = {path: leaf for path, leaf in named.items() if leaf.requires_grad and leaf.is_leaf}
        arrived: dict[int, torch.Tensor | None] = {}

        def on_gradient(key: int, grad: torch.Tensor | None) -> None:
            if grad is not None and not (grad.is_cuda and torch.cuda.is_current_stream_capturing()):
                earlier = arrived.get(key)
                arrived[key] = grad.detach().clone() if earlier is None else earlier + grad.detach()

        # `torch.autograd.grad` fires the first hook too, but only a real backward accumulates into `.grad`.
        on_any = torch.compiler.disable(on_gradient)
        on_backward = torch.compiler.disable(lambda _: driver.ran_own_backward(index))
        activity, began = self._graph_activity(), time.perf_counter()
        with ExitStack() as hooks:
            for leaf in named.values():
                hooks.callback(leaf.register_hook(functools.partial(on_any, id(leaf))).remove)
                hooks.callback(leaf.register_post_accumulate_grad_hook(on_backward).remove)
            output = driver.forward(index)
        if driver.workload.self_compiled and self._graph_activity() != activity and not arrived:
            self._recording.unseen_gradients.add(index)  # no hook fires inside a graph that was captured by hand
        driver.synchronize()
        seconds = time.perf_counter() - began
        kept = _detached(output)
        began = time.perf_counter()
        if driver.workload.grad:
            found = driver.backward(index, output, explore=True, differentiated=bool(arrived))
            if found is not None:
                arrived = found
                self._recording.unseen_gradients.discard(index)
        driver.synchronize()
        seconds += time.perf_counter() - began
        return kept, {path: arrived.get(id(leaf)) for path, leaf in (named | driver.unnamed).items()}, seconds

    def _values_of_call(self, index: int, output: Any, gradients: dict[str, torch.Tensor | None]) -> dict[Key, Leaf]:
        leaves: dict[Key, Leaf] = {}
        for path, gradient in gradients.items() if "gradients" in self._checks else ():
            leaves.update(to_leaves(Key("gradients", index, f"{path}.grad"), gradient, self._reduce))
        leaves |= self._changed_state(index)
        if "numerics" in self._checks:
            pick = self._driver.workload.compare
            try:
                chosen = pick(output) if pick else output
            except Exception as error:
                raise WorkloadError from error
            for path, value in trees.leaves(chosen, "output"):
                leaves.update(to_leaves(Key("numerics", index, path), value, self._reduce))
        return leaves

    def _pass(self, seed: int | None, before_call: Callable[[int], None]) -> tuple[dict[Key, Leaf], list[Any], float]:
        driver, total_s = self._driver, 0.0
        leaves: dict[Key, Leaf] = {}
        outputs = []
        for index in driver.one_pass(seed):
            before_call(index)
            state = _random_state(driver.device)
            output, gradients, seconds = self._call(index)
            self.drew_random |= _random_state(driver.device) != state
            outputs.append(output)
            total_s += seconds
            with self._guarded():
                leaves |= self._values_of_call(index, output, gradients)
        with self._guarded():
            leaves |= self._changed_state(END)
        self.found_queue = driver.restorer.learn()
        return leaves, outputs, total_s

    def run(self, pass_index: int, before_call: Callable[[int, int], None], keep: bool) -> float:
        """Make one seeded pass, and return the seconds spent in its calls."""
        leaves, self.outputs, seconds = self._pass(SEED + 1, functools.partial(before_call, pass_index))
        recording, own_check = self._recording, self._driver.workload.verify
        if keep and self._checks:
            with self._guarded():
                earlier = recording.passes[-1] if recording.passes else {}
                # A value that repeats is stored once.
                recording.passes.append({k: earlier[k] if same(earlier.get(k), v) else v for k, v in leaves.items()})
            if own_check and not recording.refutations:
                recording.refutations += filter(None, [verify.refute(own_check, self.outputs, self._label, pass_index)])
        return seconds

    def sample(self, reduce: Reducer) -> dict[Key, Leaf]:
        """Make one pass without seeding, and keep `reduce` of each value."""
        self._reduce = reduce
        return self._pass(None, lambda _: None)[0]

    def _coarsest_dtype(self) -> str:
        """The coarsest precision in which the workload computes, whatever it returns."""
        driver = self._driver
        dtypes = {tensor.dtype for tensor in driver.holdings.all_tensors()} | self.autocasts
        if torch.is_autocast_enabled(driver.device.type):  # the factory left it on
            dtypes.add(torch.get_autocast_dtype(driver.device.type))
        convolutions = any("Conv" in type(module).__name__ for module in driver.holdings.modules())
        if _uses_tf32(driver.device, convolutions):
            dtypes.add(torch.float16)  # TF32 has the same ten bits
        coarsest = next((d for d in (torch.bfloat16, torch.float16, torch.float32) if d in dtypes), torch.float64)
        return str(coarsest).removeprefix("torch.")

    def save(self, path: Path) -> None:
        recording = self._recording
        with self._guarded():
            self._note_weights()  # an optimizer has made its state by now
            written = (path for path, (tensor, n) in self._unlisted.items() if tensors.writes_to(tensor) != n)
            recording.unlisted_state = list(written)[:_MAX_UNLISTED]
            recording.coarsest_dtype = self._coarsest_dtype()
            torch.save(recording, path)
        recording.passes = []
