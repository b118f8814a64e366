"""Lists the variations of a workload. The list depends on the case alone, so that a verdict repeats."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from compile_gate.schema import protocol
from compile_gate.schema.variations import Edit, Variation, VariationKind
from compile_gate.torch_compat import hooks, tensors
from compile_gate.torch_compat.dynamo import Graph
from compile_gate.torch_compat.graph_shapes import GraphRun
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.observers.saved_model import SavedModel
from compile_gate.worker.variations import arguments, contents, model_changes, saved
from compile_gate.worker.variations.sizes import Sizes
from compile_gate.worker.workload.driver import RECORDED_PASS_SEED, Driver

_MAX_CALLS = 2  # such as a prefill and a decoding step
_MAX_CALLS_WATCHED = 8  # each variation of a later call would have to repeat all calls before it
_MAX_NUMBERS = 6
_EXTREME_FACTORS = (0, 1e4)


def _graphs_by_call(driver: Driver, observers: Observers) -> dict[int, list[GraphRun]]:
    """Make one pass, and return the graph runs of the first call, and of later ones that run other graphs."""
    found: dict[int, list[GraphRun]] = {}
    seen: set[object] = set()
    runs: list[GraphRun] = []

    def note(graph: Graph, inputs: tuple[Any, ...]) -> None:
        if graph.shapes:
            with hooks.guard("graph_shapes"):
                runs.append(GraphRun(graph.shapes, inputs))

    last = min(len(driver.calls), _MAX_CALLS_WATCHED) - 1
    observers.dynamo.on_run = note
    try:
        with torch.compiler.set_stance("eager_on_recompile"), driver.pass_until(last, RECORDED_PASS_SEED) as indexes:
            for index in indexes:
                graph_runs = observers.count_graph_runs()
                runs.clear()
                driver.invoke(index)
                graphs = {run.shapes for run in runs}
                if graph_runs() and (not found or graphs - seen):
                    found[index] = list(runs)
                    seen |= graphs
                if len(found) == _MAX_CALLS:
                    break
    finally:
        observers.dynamo.on_run = None
    return found


def _other_numbers(number: float) -> list[float]:
    """Return three other values. Smaller ones come first, since they stay valid as an index or a probability."""
    if isinstance(number, float):
        return [(number or 1.0) * factor for factor in (0.5, 0.75, 0.875)]
    candidates = (number - 1, number // 2, number + 1, number + 2, number + 3)
    return [other for other in dict.fromkeys(candidates) if other != number and (other > 0 or number < 0)][:3]


class _CallVariations:
    """The variations of one declared call."""

    def __init__(self, driver: Driver, index: int, runs: list[GraphRun]) -> None:
        self._driver = driver
        self._index = index
        self._runs = runs
        state = {id(leaf) for leaf in driver.workload_tensors.state_leaves().values()}
        values = arguments.editable(driver.calls[index])
        self._tensors: dict[str, torch.Tensor] = {}
        self._numbers: dict[str, float] = {}
        for path, value in values.items():
            if not isinstance(value, torch.Tensor):
                if math.isfinite(value) and len(self._numbers) < _MAX_NUMBERS:
                    self._numbers[path] = value
            elif id(value) not in state:
                self._tensors[path] = value

    def _of(self, kind: VariationKind, *edits: Edit) -> Variation:
        return Variation(kind=kind, call=self._index, edits=edits)

    def data(self, extreme_values: bool) -> Iterator[Variation]:
        edits = [edit for path, tensor in self._tensors.items() for edit in contents.other_data(path, tensor)]
        if edits:
            yield self._of("data", *edits)
        scaled = [edit for edit in edits if edit.operation == "scale"]
        for factor in _EXTREME_FACTORS if extreme_values and scaled else ():
            yield self._of("extreme_values", *(dataclasses.replace(edit, number=factor) for edit in scaled))

    def weights(self) -> Iterator[Variation]:
        names = tuple(model_changes.parameters_to_change(self._driver.workload_tensors))
        if names:
            yield Variation(kind="weights", call=self._index, parameters=names)
            if self._driver.workload_tensors.models():
                yield Variation(kind="load_state_dict", call=self._index, parameters=names)

    def strides(self) -> Iterator[Variation]:
        """Yield the tensors in another order in memory, and as slices, whose offset no guard checks.

        A tensor with a static address is not sliced, since the user has promised that it stays where it is.
        """
        dense = {path: tensor for path, tensor in self._tensors.items() if tensor.is_contiguous() and tensor.numel()}
        reordered = [
            Edit(path=path, operation="channels_last" if tensor.dim() == 4 else "transpose")
            for path, tensor in dense.items()
            if tensor.dim() > 1 and tensor.shape[-1] > 1 and tensor.shape[-2] > 1
        ]
        sliced = [
            Edit(path=path, operation="offset")
            for path, tensor in dense.items()
            if tensor.dim() and not tensors.has_static_address(tensor)
        ]
        return (self._of("strides", *edits) for edits in (reordered, sliced) if edits)

    def numbers(self, *, compiles: bool) -> Iterator[Variation]:
        """Yield three values of each number. Dynamo makes a number dynamic at its second, so they run in turn."""
        for path, number in self._numbers.items():
            earlier: tuple[Variation, ...] = ()
            for other in _other_numbers(number):
                variation = self._of("number", Edit(path=path, operation="set", number=other))
                if compiles:
                    variation = dataclasses.replace(variation, compiles=True)
                    yield dataclasses.replace(variation, after=earlier)
                    earlier += (variation,)
                else:
                    yield variation

    def modes(self) -> Iterator[Variation]:
        models = self._driver.workload_tensors.models().values()
        if models:
            yield self._of("eval" if any(model.training for model in models) else "train")
        yield self._of("no_grad" if self._driver.workload.grad else "grad")

    def sizes(self) -> Sizes:
        return Sizes(self._index, self._tensors, self._runs, self._driver.device.type, grad=self._driver.workload.grad)

    def with_compiling(self, sizes: Sizes) -> Iterator[Variation]:
        kinds: tuple[VariationKind, ...] = ("autocast", "inference_mode", "warm_cache", "cold_cache")
        reordered = [variation for variation in self.strides() if variation.edits[0].operation != "offset"]
        for variation in (*reordered, *self.modes(), *map(self._of, kinds)):
            yield dataclasses.replace(variation, compiles=True)
        yield from self.numbers(compiles=True)
        yield from sizes.with_compiling()


def _risk(variation: Variation) -> tuple[bool, float]:
    """Return a key that puts last the variations that may end a process, and then those that drop its compiled code.

    An index out of range ends a process on a GPU, and is likelier the more a size grows.
    """
    if variation.compiles:
        return True, 0.0
    if variation.kind == "size":
        return False, max(1.0, variation.size / variation.declared_size)
    return False, float(variation.kind == "number")


def _of_a_saved_model(driver: Driver, model: SavedModel, request: protocol.ListVariations) -> Iterator[Variation]:
    """Yield other data and the sizes that a saved model accepts. It holds its weights, mode and numbers by design."""
    # In a small call, unrelated dimensions are often equal and so look tied.
    index = driver.workload_tensors.largest_call(_MAX_CALLS_WATCHED)
    declared = driver.calls[index]
    runs = [model.graph_run(declared)] if model.graph_run else []
    call = _CallVariations(driver, index, runs)
    yield from call.data(request.extreme_values)
    for variation in call.sizes().without_compiling() if runs else ():
        if saved.accepts(model, driver.workload, arguments.varied_call(declared, variation)):
            yield variation


def variations_of(
    driver: Driver, observers: Observers, request: protocol.ListVariations, *, runs_in_torch: bool = True
) -> tuple[Variation, ...]:
    """Return the variations of a settled compiled build, in the order in which to try them."""
    found: list[Variation] = []
    graphs_by_call = {} if observers.saved_model else _graphs_by_call(driver, observers)
    hooks.require("graph_shapes")
    with driver.pass_until(0) as indexes:
        next(indexes)  # a call may have written to its inputs, which this puts back
    with tensors.unobserved():
        if observers.saved_model:
            return tuple(sorted(_of_a_saved_model(driver, observers.saved_model, request), key=_risk))
        for index, runs in graphs_by_call.items():
            call = _CallVariations(driver, index, runs)
            found += call.data(request.extreme_values)
            # A package holds its weights by design. Neither it nor a CUDA graph that was captured by hand has guards.
            if observers.packages or not runs_in_torch:
                continue
            found += call.weights()
            if not runs:
                continue
            sizes = call.sizes()
            found += [*call.strides(), *call.modes(), *call.numbers(compiles=False), *sizes.without_compiling()]
            if request.deep:
                found += call.with_compiling(sizes)
    return tuple(sorted(found, key=_risk))
