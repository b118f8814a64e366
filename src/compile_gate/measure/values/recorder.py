"""Recording the outputs, gradients and state of a build, for another process to compare."""

import copy
import functools
import pickle
import random
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from compile_gate.measure import frames
from compile_gate.measure.probes import about
from compile_gate.measure.workload import trees
from compile_gate.measure.workload.driver import SEED, Driver, WorkloadError
from compile_gate.measure.workload.restore import fingerprint, identical
from compile_gate.records.measurement import Mismatch
from compile_gate.records.wording import quote

# CUDA graphs warm up, record and replay; a pass may be a single call.
RECORDED_PASSES = 3
END = -1  # in place of a call's index: after the last call


class Key(NamedTuple):
    check: str
    call: int
    path: str


@dataclass(frozen=True)
class Leaf:
    """A value on the host. `label` is its dtype, or all of it if it is not a number."""

    label: str
    values: torch.Tensor | None = None
    trained: bool = False
    opaque: bool = False


@dataclass
class Recording:
    """`passes` holds only the state that changed; `initial`, what that was; `watched`, all that was looked at."""

    passes: list[dict[Key, Leaf]] = field(default_factory=list)
    initial: dict[Key, Leaf] = field(default_factory=dict)
    watched: set[Key] = field(default_factory=set)
    start: dict[Key, str] = field(default_factory=dict)
    unseen_gradients: set[int] = field(default_factory=set)
    lowest_dtype: str = "float64"
    refuted: list[Mismatch] = field(default_factory=list)

    @cached_property
    def calls(self) -> set[int]:
        return {key.call for each in self.passes for key in each}

    @cached_property
    def trains(self) -> list[bool]:
        """For each pass, whether it changed a trained weight."""
        return [any(key.check == "state" and leaf.trained for key, leaf in each.items()) for each in self.passes]


def to_leaf(value: Any, reduce: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Leaf:
    if isinstance(value, trees.Opaque):
        return Leaf(value.type_name, opaque=True)
    if isinstance(value, trees.WORDS) or (isinstance(value, int) and abs(value) >= 2**63):
        return Leaf(repr(value))
    try:
        tensor = value.detach() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    except (TypeError, NotImplementedError):
        return Leaf(type(value).__name__, opaque=True)
    label = str(tensor.dtype).removeprefix("torch.")
    if not isinstance(value, torch.Tensor):
        label = f"numpy {label}" if isinstance(value, (np.ndarray, np.generic)) else f"Python {type(value).__name__}"
    values = (reduce(tensor) if reduce else tensor).to("cpu", copy=True)
    return Leaf(label, values, trained=isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf)


def _detached(output: Any) -> Any:
    """A copy of an output, with its structure, that the next call cannot overwrite."""
    copies = {id(tensor): tensor.detach().clone() for _, tensor in trees.tensors(output)}
    try:
        return copy.deepcopy(output, copies)
    except Exception:  # it holds something that cannot be copied, such as a generator
        return output


def _random_state(device: torch.device) -> object:
    cuda = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return torch.get_rng_state().numpy().tobytes(), cuda, random.getstate(), pickle.dumps(np.random.get_state())


class Recorder:
    def __init__(self, driver: Driver, checks: frozenset[str], graph_activity: Callable[[], int]) -> None:
        self._driver, self._graph_activity = driver, graph_activity
        self._checks = checks | ({"numerics"} if "randomness" in checks else set())
        self._recording = Recording()
        self._reduce: Callable[[torch.Tensor], torch.Tensor] | None = None
        self.outputs: list[Any] = []
        self.drew_random = False
        self.autocasts: set[torch.dtype] = set()
        self._before = self._watched(END)
        for index in range(len(driver.calls)):
            self._before |= self._watched(index)
        self._recording.watched = set(self._before)
        tensors = {key: leaf for key, leaf in self._before.items() if isinstance(leaf, torch.Tensor)}
        if checks:
            self._recording.start = {key: fingerprint(leaf) for key, leaf in tensors.items()}
        shapes = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for k, t in tensors.items() if k.call != END]
        self.signature = " ".join(dict.fromkeys(shapes)).replace(", ", ",") or "no tensors"
        if len(self.signature) > 100:
            self.signature = f"{self.signature[:80]}... #{zlib.crc32(self.signature.encode()):08x}"

    def _watched(self, index: int) -> dict[Key, Any]:
        holdings = self._driver.holdings
        leaves = holdings.state_leaves() if index == END else holdings.input_leaves(index)
        return {Key("state", index, path): leaf for path, leaf in leaves.items() if not isinstance(leaf, trees.Opaque)}

    def _changed_state(self, index: int) -> dict[Key, Leaf]:
        changed, restorer = {}, self._driver.restorer
        for key, now in self._watched(index).items() if "state" in self._checks else ():
            before = self._before.get(key, self)
            if isinstance(now, (torch.Tensor, np.ndarray)):
                if now is before and restorer.untouched(now):
                    continue
            elif type(now) is type(before) and now == before:
                continue
            changed[key] = to_leaf(now, self._reduce)
            if key in self._before and key not in self._recording.initial:
                saved = restorer.initial(before)
                self._recording.initial[key] = to_leaf(before if saved is None else saved)
        return changed

    def _call(self, index: int) -> tuple[Any, dict[Key, Leaf], float]:
        """Run one call, and return its output, its gradients and the seconds that it took."""
        driver = self._driver
        named = (driver.holdings.weights() | driver.holdings.input_tensors(index)) if driver.workload.grad else {}
        named = {path: leaf for path, leaf in named.items() if leaf.requires_grad and leaf.is_leaf}
        arrived: dict[int, torch.Tensor | None] = {}

        def on_gradient(key: int, grad: torch.Tensor | None) -> None:
            driver.ran_own_backward(index)
            if grad is not None and not (grad.is_cuda and torch.cuda.is_current_stream_capturing()):
                earlier = arrived.get(key)
                arrived[key] = grad.detach().clone() if earlier is None else earlier + grad.detach()

        hook, activity = torch.compiler.disable(on_gradient), self._graph_activity()
        began = time.perf_counter()
        with ExitStack() as hooks:
            for leaf in named.values():
                hooks.callback(leaf.register_hook(functools.partial(hook, id(leaf))).remove)
            output = driver.forward(index)
        if driver.workload.self_compiled and self._graph_activity() != activity and not arrived:
            self._recording.unseen_gradients.add(index)  # no hook fires inside a graph that was captured by hand
        driver.synchronize()
        seconds = time.perf_counter() - began
        kept = _detached(output)
        began = time.perf_counter()
        if driver.workload.grad and (found := driver.backward(index, output, explore=True)) is not None:
            arrived = found
            self._recording.unseen_gradients.discard(index)
        driver.synchronize()
        seconds += time.perf_counter() - began
        gradients = {
            Key("gradients", index, f"{path}.grad"): to_leaf(arrived.get(id(leaf)), self._reduce)
            for path, leaf in ((named | driver.unnamed).items() if "gradients" in self._checks else ())
        }
        return kept, gradients, seconds

    def _pass(self, seed: int | None, before_call: Callable[[int], None]) -> tuple[dict[Key, Leaf], float]:
        driver, total_s = self._driver, 0.0
        leaves: dict[Key, Leaf] = {}
        self.outputs = []
        for index in driver.one_pass(seed):
            before_call(index)
            state = _random_state(driver.device)
            output, gradients, seconds = self._call(index)
            self.drew_random |= _random_state(driver.device) != state
            self.outputs.append(output)
            total_s += seconds
            leaves |= gradients | self._changed_state(index)
            if "numerics" in self._checks:
                try:
                    chosen = driver.workload.compare(output) if driver.workload.compare else output
                except Exception as error:
                    raise WorkloadError from error
                for path, value in trees.leaves(chosen, "output"):
                    leaves[Key("numerics", index, path)] = to_leaf(value, self._reduce)
        leaves |= self._changed_state(END)
        driver.restorer.learn()
        return leaves, total_s

    def run(self, number: int, before_call: Callable[[int, int], None], keep: bool) -> float:
        """Make one seeded pass, and return the seconds spent in its calls."""
        leaves, seconds = self._pass(SEED + 1, functools.partial(before_call, number))
        if keep and self._checks:
            earlier = self._recording.passes[-1] if self._recording.passes else {}
            # A value that repeats is stored once.
            self._recording.passes.append({k: earlier[k] if same(earlier.get(k), v) else v for k, v in leaves.items()})
            self._verify(number)
        return seconds

    def sample(self, reduce: Callable[[torch.Tensor], torch.Tensor]) -> dict[Key, Leaf]:
        """Make one pass without seeding, and keep `reduce` of each value."""
        self._reduce = reduce
        return self._pass(None, lambda _: None)[0]

    def _verify(self, number: int) -> None:
        verify = self._driver.workload.verify
        if verify is None or self._recording.refuted:
            return
        try:
            with torch.compiler.set_stance("force_eager"):
                verdict = verify(self.outputs)
                if isinstance(verdict, (bool, np.bool_, torch.Tensor)) and not verdict:
                    raise AssertionError("it returned False")
        except Exception as error:
            place = frames.of_exception(error)
            text = quote(frames.headline(f"{type(error).__name__}: {str(error) or place.code}"))
            self._recording.refuted.append(
                Mismatch(
                    check="numerics", kind="verify", where=f"pass {number + 1}", message=text, location=place.location
                )
            )

    def _lowest_dtype(self) -> str:
        """The coarsest precision in which the workload computes, whatever it returns."""
        driver = self._driver
        dtypes = {tensor.dtype for tensor in driver.holdings.all_tensors()} | self.autocasts
        if torch.is_autocast_enabled(driver.device.type):  # around it all
            dtypes.add(torch.get_autocast_dtype(driver.device.type))
        convolutions = any("Conv" in type(module).__name__ for module in driver.holdings.modules())
        if about.uses_tf32(driver.device, convolutions):
            dtypes.add(torch.float16)  # TF32 has the same ten bits
        coarsest = next((d for d in (torch.bfloat16, torch.float16, torch.float32) if d in dtypes), torch.float64)
        return str(coarsest).removeprefix("torch.")

    def save(self, path: Path) -> None:
        self._recording.lowest_dtype = self._lowest_dtype()
        torch.save(self._recording, path)
        self._recording.passes = []


def same(a: Leaf | None, b: Leaf | None) -> bool:
    if a is None or b is None or a.label != b.label:
        return False
    return a.values is b.values or (a.values is not None and b.values is not None and identical(a.values, b.values))


def load(path: Path) -> Any:
    """What a worker of this run saved in the run's private folder, or None."""
    return torch.load(path, weights_only=False, mmap=True) if path.exists() else None
