"""Makes the passes that record a build's outputs, gradients and state. Each is stored as soon as it exists."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compile_gate.schema.values import slope_tolerance
from compile_gate.torch_compat import parallelism, tensors
from compile_gate.worker import blame, machine
from compile_gate.worker.values import calls, finite_differences, recording, sketch, verify
from compile_gate.worker.values.effects import EffectWatch
from compile_gate.worker.values.keys import END, Key
from compile_gate.worker.values.layout import LayoutWatch
from compile_gate.worker.values.recording import Leaf, Recording, TensorStore, TensorSummary, to_leaves
from compile_gate.worker.values.state import StateWatch
from compile_gate.worker.values.store import ValueFile
from compile_gate.worker.workload import trees
from compile_gate.worker.workload.driver import RECORDED_PASS_SEED, Driver, WorkloadError

# The most numbers that one pass keeps, over all its calls. Tensors that do not fit are kept as sketches. The outputs'
# budget holds the logits of a Llama 3 for 1,024 tokens whole. The others keep a training step of any size to about
# 200 MB for each build.
_BUDGETS = {"numerics": 2**27, "gradients": 2**23, "state": 2**23}
_HALF = (torch.bfloat16, torch.float16)


def random_state(device: torch.device) -> object:
    cuda = None
    if device.type == "cuda":
        cuda = torch.cuda.get_rng_state(device).tolist()
    return torch.get_rng_state().numpy().tobytes(), cuda, random.getstate(), pickle.dumps(np.random.get_state())


def _sizes(value: Any) -> list[int]:
    if isinstance(value, torch.Tensor):
        return [part.numel() for part in tensors.stored_parts(value).values()]
    return [value.size] if isinstance(value, np.ndarray) else [1]


class Recorder:
    """Records the values that `checks` need. If the recording itself fails, `problem` says why and the passes go on."""

    def __init__(
        self, driver: Driver, checks: frozenset[str], folder: Path, label: str, graph_activity: Callable[[], int]
    ) -> None:
        self._driver = driver
        self._label = label
        self._graph_activity = graph_activity
        self._checks = checks
        if "randomness" in checks:
            self._checks = checks | {"numerics"}
        self.recording = Recording(
            has_given_gradients=driver.has_given_gradients, outputs_picked=driver.workload.compare is not None
        )
        self._random_calls: set[int] = set()
        self._layouts: LayoutWatch | None = None
        self.autocasts: set[torch.dtype] = set()
        self.problem: str | None = None
        if checks:
            self._file = ValueFile(folder)
            with self._guarded():
                self._state = StateWatch(driver)
                self.recording.watched = set(self._state.before)
                if "state" in checks:
                    self.recording.nans_at_start = self._state.nans_in_weights()
                    self._effects = EffectWatch(driver.workload_tensors.roots, self.recording.effects)

    @property
    def drew_random(self) -> bool:
        return bool(self._random_calls)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Run the recorder's own code unobserved. If it raises, set `problem` and stop recording."""
        try:
            with tensors.unobserved():
                yield
        except WorkloadError:
            raise
        except Exception as error:
            self.problem = blame.probe_failure(error)
            self._checks = frozenset()

    def _limit(self, check: str, index: int, values: dict[Any, Any]) -> int:
        """Return the most numbers to keep of each of these values, given the check's budget."""
        budget = _BUDGETS[check]
        if index != END:
            budget //= len(self._driver.calls)
        sizes = []
        for value in values.values():
            sizes += _sizes(value)
        return sketch.limit_for(sizes, budget)

    def _kept(self, tensor_store: TensorStore, values: dict[Key, Any], limit: int) -> dict[Key, Leaf]:
        """Store the values with `tensor_store`, and return their leaves."""
        leaves: dict[Key, Leaf] = {}
        for key, value in values.items():
            leaves.update(to_leaves(key, value, tensor_store, limit))
        return leaves

    def _outputs(self, tensor_store: TensorStore, index: int, output: Any) -> dict[Key, Leaf]:
        output = calls.picked(self._driver.workload, output)
        with self._guarded():
            values = {Key("numerics", index, path): value for path, value in trees.leaves(output, "output")}
            return self._kept(tensor_store, values, self._limit("numerics", index, values))
        return {}

    def _changed_state(self, tensor_store: TensorStore, index: int) -> dict[Key, Leaf]:
        with self._guarded():
            changed = self._state.changed(index)
            limit = self._limit("state", index, changed)
            if tensor_store is self._file:
                initial = self._state.initial([key for key in changed if key not in self.recording.initial])
                self.recording.initial |= self._kept(tensor_store, initial, limit)
            return self._kept(tensor_store, changed, limit)
        return {}

    def _call(
        self, tensor_store: TensorStore | None, index: int, on_output: Callable[[Any], None]
    ) -> tuple[dict[Key, Leaf], float]:
        """Run one call, and return what is kept of its values and the seconds that it took."""
        driver = self._driver
        leaves = calls.leaves_of(driver, index)
        limit = self._limit("gradients", index, leaves | driver.unnamed)

        def condense(gradient: torch.Tensor) -> dict[str, TensorSummary]:
            with self._guarded():
                if tensor_store and "gradients" in self._checks:
                    return {
                        step: tensor_store.condense(part, limit) for step, part in tensors.dense_parts(gradient).items()
                    }
            return {}

        call = calls.WatchedCall(driver, index, leaves, condense)
        activity = self._graph_activity()
        before = random_state(driver.device)
        output = call.forward()
        drew = random_state(driver.device) != before
        if driver.workload.self_compiled and self._graph_activity() != activity and not call.arrived:
            self.recording.unseen_gradients.add(index)  # no hook fires inside a graph that was captured by hand
        outputs = {}
        if tensor_store and "numerics" in self._checks:
            outputs = self._outputs(tensor_store, index, output)
        if self._layouts and "layout" in self._checks:
            with self._guarded():
                self._layouts.add(index, output, in_a_cuda_graph=self._graph_activity() != activity)
        on_output(output)
        before = random_state(driver.device)
        gradients, by_the_gate = call.backward(output)
        if drew or (by_the_gate and random_state(driver.device) != before):
            self._random_calls.add(index)
        if by_the_gate:
            self.recording.unseen_gradients.discard(index)
        kept: dict[Key, Leaf] = {}
        if tensor_store and "gradients" in self._checks:
            with self._guarded():
                named = {Key("gradients", index, f"{path}.grad"): value for path, value in gradients.items()}
                kept = self._kept(tensor_store, named, self._limit("gradients", index, leaves | driver.unnamed))
        if tensor_store and "state" in self._checks:
            kept |= self._changed_state(tensor_store, index)
        return kept | outputs, call.seconds

    def _pass(
        self,
        tensor_store: TensorStore | None,
        seed: int | None,
        before_call: Callable[[int], None],
        on_output: Callable[[Any], None],
    ) -> tuple[dict[Key, Leaf], float]:
        """Make one pass, and return what is kept of its values and the seconds spent in its calls."""
        leaves: dict[Key, Leaf] = {}
        total_s = 0.0
        for index in self._driver.one_pass(seed):
            if index == 0 and tensor_store and "state" in self._checks:
                with self._guarded():
                    self._effects.begin()
            before_call(index)
            kept, seconds = self._call(tensor_store, index, on_output)
            leaves |= kept
            total_s += seconds
        if tensor_store and "state" in self._checks:
            with self._guarded():
                self._effects.end(drawing=seed is None)
            leaves |= self._changed_state(tensor_store, END)
        return leaves, total_s

    def run(
        self, pass_index: int, before_call: Callable[[int, int], None], on_output: Callable[[Any], None], keep: bool
    ) -> float:
        """Make one seeded pass, and return the seconds spent in its calls."""
        verify_outputs = None
        if keep and self._checks and not self.recording.refutations:
            verify_outputs = self._driver.workload.verify
        outputs = []

        def look_at(output: Any) -> None:
            on_output(output)
            if verify_outputs:
                outputs.append(calls.detached(output, clone=True))

        tensor_store = None
        layouts = None
        if keep and self._checks:
            tensor_store = self._file
            layouts = LayoutWatch(self._driver.workload_tensors)
        self._layouts = layouts
        leaves, seconds = self._pass(tensor_store, RECORDED_PASS_SEED, partial(before_call, pass_index), look_at)
        self._layouts = None
        if layouts:
            self.recording.passes.append(leaves)
            self.recording.layouts.append(layouts.layouts)
        if verify_outputs:
            failure = verify.refute(verify_outputs, outputs, self._label, pass_index)
            if failure:
                self.recording.refutations.append(failure)
        return seconds

    def sample(self, tensor_store: TensorStore) -> dict[Key, Leaf]:
        """Make one pass without seeding, and return what `tensor_store` kept of its values."""
        leaves = self._pass(tensor_store, None, lambda _: None, lambda _: None)[0]
        self._driver.restorer.learn()  # a random path may change what no earlier pass did
        return leaves

    def measure_slopes(self, *, compiled: bool) -> None:
        """Check gradients by finite differences, in the first call that draws random numbers and gives gradients."""
        first = self.recording.passes[0] if self.recording.passes else {}
        with_gradients = {key.call for key, leaf in first.items() if key.check == "gradients" and not leaf.blank}
        call = min(with_gradients & self._random_calls, default=None)
        if call is not None:
            tolerance = slope_tolerance(self.coarsest_dtype)
            self.recording.slopes = finite_differences.measure(self._driver, call, tolerance, compiled=compiled)

    def _dtypes(self) -> set[torch.dtype]:
        """Return all dtypes that the workload computes in, whatever it returns."""
        device = self._driver.device.type
        left_on = set()
        if torch.is_autocast_enabled(device):
            left_on.add(torch.get_autocast_dtype(device))
        held = {tensor.dtype for tensor in self._driver.workload_tensors.all_tensors()}
        return held | self.autocasts | left_on | parallelism.compute_dtypes(self._driver.workload_tensors.modules())

    @property
    def half_precision(self) -> bool:
        return not self._dtypes().isdisjoint(_HALF)

    @property
    def coarsest_dtype(self) -> str:
        """The name of the least precise dtype that the workload computes in. TF32 counts as float16."""
        driver = self._driver
        dtypes = self._dtypes()
        convolutions = any("Conv" in type(module).__name__ for module in driver.workload_tensors.modules())
        if driver.device.type == "cuda" and (convolutions or machine.allows_tf32()):
            dtypes.add(torch.float16)  # TF32 has the same ten bits of mantissa
        for dtype in (*_HALF, torch.float32):
            if dtype in dtypes:
                return recording.dtype_name(dtype)
        return recording.dtype_name(torch.float64)

    def save_again(self, path: Path) -> None:
        """Save the recording again, with what the passes that check random values have added."""
        if self._checks:
            recording.save(self.recording, path)

    def save(self, path: Path) -> None:
        """Complete the recording with what is known only after the passes, and save it."""
        if self._checks:
            with self._guarded():
                self.recording.weights = set(self._state.weights())  # an optimizer has made its state by now
                self.recording.unlisted_state = self._state.unlisted_changes()
                self.recording.coarsest_dtype = self.coarsest_dtype
                self.recording.tf32 = machine.allows_tf32()
                recording.save(self.recording, path)
