"""Runs variations in a live build, each from the workload's start, and puts back what each one changed."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

import torch

from compile_gate.errors import GateError
from compile_gate.schema import protocol
from compile_gate.schema.values import Comparison, rtol_of
from compile_gate.schema.variations import CHANGES_WEIGHTS, Variation
from compile_gate.system import debug_log
from compile_gate.torch_compat import caches, dispatch, dynamo, stance, versions
from compile_gate.worker import blame
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.values import calls, recording
from compile_gate.worker.values.keys import Key
from compile_gate.worker.values.recorder import random_state
from compile_gate.worker.values.recording import Leaf
from compile_gate.worker.values.store import ValueFile
from compile_gate.worker.variations import arguments, model_changes, samples
from compile_gate.worker.variations.undefined import UndefinedResults
from compile_gate.worker.workload.driver import RECORDED_PASS_SEED, Driver, WorkloadError

# The second pass may still compile, because it sees state that the first one created.
_WARM_UP_PASSES = 2
# These take the path of the declared call, so they write to nothing that it leaves alone.
_ON_THE_DECLARED_PATH = ("declared", "data", "strides", *CHANGES_WEIGHTS)


class _CannotVary(Exception):
    """The variation cannot be made in this build, as when a model refuses to load its own weights."""


def _make_call(driver: Driver, index: int) -> None:
    """Make one call with its backward, whether the call or the gate runs that."""
    call = calls.WatchedCall(driver, index, calls.leaves_of(driver, index), lambda gradient: {})
    call.backward(call.forward())


@contextmanager
def _in_place_of_its_call(
    driver: Driver, variation: Variation, seed: int, around_call: Callable[[], AbstractContextManager[object]]
) -> Iterator[Driver]:
    """Make the calls before the variation's, apply the variation, and yield the driver that makes the varied call."""
    with driver.pass_until(variation.call, seed) as indexes, ExitStack() as undo:
        for index in indexes:
            if index == variation.call:
                break
            _make_call(driver, index)
        workload = model_changes.in_other_mode(driver.workload, variation, driver.device)
        try:
            call = arguments.varied_call(driver.calls[variation.call], variation)
            model_changes.change_models(undo, driver, variation)
        except Exception as error:
            raise _CannotVary from error
        with torch.set_grad_enabled(workload.grad), around_call():
            yield driver.with_call(variation.call, call, workload)


def warm_up(driver: Driver, variation: Variation) -> None:
    """Make the declared calls, and the variations that this one comes after, for the compiles that they cause."""
    for _ in range(_WARM_UP_PASSES):
        for index in driver.one_pass(RECORDED_PASS_SEED):
            _make_call(driver, index)
        driver.restorer.learn()
    for earlier in variation.after:
        try:
            with _in_place_of_its_call(driver, earlier, RECORDED_PASS_SEED, nullcontext) as varied:
                _make_call(varied, earlier.call)
        except (WorkloadError, _CannotVary):
            debug_log.note_error("making a variation that another one comes after")
        driver.restorer.learn()


def _no_graph_runs() -> int:
    return 0


def _is_out_of_memory(error: BaseException) -> bool:
    cause = blame.cause_of(error)
    return isinstance(cause, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(cause)


def _require_a_working_device(device: torch.device) -> None:
    """Raise if a kernel has faulted, after which this process cannot use the GPU again."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            raise GateError("A kernel faulted on the device.") from None


class VariationRunner:
    """Answers the requests to run and compare variations, in a settled build of either kind."""

    def __init__(
        self, undo: ExitStack, driver: Driver, observers: Observers, folder: Path, coarsest_dtype: str
    ) -> None:
        self._driver = driver
        self._observers = observers
        self._folder = folder
        self._store = ValueFile(folder)
        in_graphs = {dtype for graph in observers.dynamo.graphs for dtype in graph.dtypes}
        self._coarsest_dtype = max({coarsest_dtype} | in_graphs & {"bfloat16", "float16"}, key=rtol_of)
        self._ran: set[Variation] = set()  # since the declared calls were last compiled
        self._compiled: set[Variation] = set()  # those of them that compiled something
        versions.keep(undo, model_changes.plain_parameters(driver.workload_tensors).values())

    def _file(self, side: protocol.Side) -> Path:
        return self._folder / f"{side}.variation"

    def _bring_graphs_up_to(self, variation: Variation) -> None:
        """Compile afresh unless the graphs are those that the variation would meet in a fresh process."""
        is_about_the_cache = variation.kind in ("warm_cache", "cold_cache")
        if is_about_the_cache or not self._compiled <= set(variation.after) <= self._ran:
            dynamo.forget_compiled_code()
            warm_up(self._driver, variation)
            self._ran = set(variation.after)
            self._compiled = set(variation.after)
        if is_about_the_cache:
            self._compiled.add(variation)

    def _attempt(
        self, request: protocol.RunVariation, around_call: Callable[[], AbstractContextManager[object]]
    ) -> tuple[protocol.VariationRun, int]:
        """Run a variation once, and return what happened and how many graphs the varied call ran."""
        variation, device = request.variation, self._driver.device
        graph_runs: Callable[[], int] = _no_graph_runs
        try:
            with _in_place_of_its_call(self._driver, variation, request.seed, around_call) as varied:
                graph_runs = self._observers.count_graph_runs()
                before = random_state(device)
                leaves = samples.record_call(varied, self._driver, variation.call, self._store)
                drew_random = random_state(device) != before
        except (WorkloadError, _CannotVary, torch.OutOfMemoryError) as error:
            debug_log.log.debug("As %s, a variation raised %.300r", request.side, error.__cause__ or error)
            outcome: protocol.VariationOutcome = "refused"
            if isinstance(error, _CannotVary) or _is_out_of_memory(error):
                outcome = "dropped"
            elif graph_runs() and dynamo.is_from_a_graph(blame.cause_of(error)):
                outcome = "raised"
            return protocol.VariationRun(outcome=outcome), graph_runs()
        return self._saved(request, leaves, drew_random), graph_runs()

    def _saved(
        self, request: protocol.RunVariation, leaves: dict[Key, Leaf], drew_random: bool
    ) -> protocol.VariationRun:
        dtype = "bfloat16" if request.variation.kind == "autocast" else self._coarsest_dtype
        recording.save(samples.CallValues(leaves, dtype), self._file(request.side))
        filled = {key: leaf for key, leaf in leaves.items() if not leaf.blank or leaf.shape}
        values = tuple(
            protocol.SeenValue(
                place=key.place(),
                digest=leaf.digest or leaf.label,
                is_finite=not leaf.traits.nans and leaf.traits.infinities == leaf.traits.negative_infinities,
            )
            for key, leaf in filled.items()
        )
        return protocol.VariationRun(outcome="ran", values=values, drew_random=drew_random)

    def _run_eagerly(self, request: protocol.RunVariation) -> protocol.VariationRun:
        undefined = UndefinedResults()

        def around_call() -> AbstractContextManager[object]:
            return dispatch.Listening(undefined.hear) if request.find_undefined else nullcontext()

        observers = self._observers
        replays = observers.captures.replays
        with ExitStack() as undo:
            stance.force_eager(undo)
            run, graph_runs = self._attempt(request, around_call)
        # No stance stops a saved model or a CUDA graph that was captured by hand, and each would agree with itself.
        ran_saved_model = graph_runs and (observers.saved_model or observers.packages)
        if run.outcome != "ran" or ran_saved_model or observers.captures.replays != replays:
            return protocol.VariationRun(outcome="dropped")
        return dataclasses.replace(run, undefined=tuple(sorted(undefined.operators)))

    def _run_with_compiling(self, request: protocol.RunVariation) -> tuple[protocol.VariationRun, int]:
        variation = request.variation
        with ExitStack() as undo:
            if variation.kind == "cold_cache":
                caches.stop_caching_graphs(undo)
            self._bring_graphs_up_to(variation)
            compiles = self._observers.dynamo.activity
            attempt = self._attempt(request, nullcontext)
        alone = dataclasses.replace(variation, after=())
        self._ran.add(alone)
        if self._observers.dynamo.activity != compiles:
            self._compiled.add(alone)
        return attempt

    def _run_compiled(self, request: protocol.RunVariation) -> protocol.VariationRun:
        """Run a variation through the compiled code.

        Unless it may compile, the first guard that refuses it ends the call, which then costs nothing. If some graph
        has accepted it by then, it runs again with the refused parts in eager.
        """
        if request.variation.compiles:
            run, graph_runs = self._run_with_compiling(request)
        else:
            run, graph_runs = self._attempt(request, lambda: torch.compiler.set_stance("fail_on_recompile"))
            if run.outcome == "refused" and graph_runs:
                run, graph_runs = self._attempt(request, lambda: torch.compiler.set_stance("eager_on_recompile"))
        if run.outcome == "ran" and not graph_runs:
            return protocol.VariationRun(outcome="refused")
        return run

    def run(self, request: protocol.RunVariation) -> protocol.VariationRun:
        """Run one variation, and save its values under the name of its side."""
        try:
            run = self._run_compiled(request) if request.side == "compiled" else self._run_eagerly(request)
        finally:
            _require_a_working_device(self._driver.device)
        kind = request.variation.kind
        if kind in ("train", "eval") or (kind not in _ON_THE_DECLARED_PATH and run.outcome != "refused"):
            self._driver.restorer.learn()
        return run

    def compare(self, request: protocol.CompareVariation) -> Comparison:
        """Compare the values that a side saved last with eager's."""
        got, want = recording.load(self._file(request.side)), recording.load(self._file("eager"))
        return samples.compare(got, want, request.tolerances, self._driver.device)
