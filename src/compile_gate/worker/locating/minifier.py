"""The worker's side of the engine's search for the origin of a wrong value or of a crash.

The build's graphs are run eagerly, and only the subgraphs that the engine asks for are compiled.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from compile_gate.schema import protocol
from compile_gate.schema.locating import A_CRASH, CrashTried, FollowedGraphs
from compile_gate.schema.values import Place, rtol_of
from compile_gate.torch_compat import caches, dispatch, graphs, inductor, tensors
from compile_gate.worker import sources
from compile_gate.worker.locating import custom_operators, divergence, script
from compile_gate.worker.locating.crashes import CrashTrial
from compile_gate.worker.locating.op_trace import OpTrace, OpTraceRecorder
from compile_gate.worker.locating.subgraphs import Execution, Trial, copied
from compile_gate.worker.values import calls, state
from compile_gate.worker.values.keys import END, Key
from compile_gate.worker.values.recording import load, save
from compile_gate.worker.workload import trees
from compile_gate.worker.workload.driver import RECORDED_PASS_SEED, Driver

_MAX_RUNS_OF_A_GRAPH = 2  # of a graph that runs many times, the first and the latest are kept


class Minifier:
    """Traces a wrong value, and compiles subgraphs of the graphs that led to it.

    Create it before the case's factory runs, and pass the driver to `follow` afterwards.
    """

    def __init__(self, undo: ExitStack, device: torch.device, folder: Path) -> None:
        self._device = device
        self._folder = folder
        self._nodes = graphs.watch_nodes(undo)
        self._runs: dict[int, list[Execution]] = {}
        self._following = False
        self._is_for_a_crash = False
        self._interpreting = undo.enter_context(ExitStack())
        graphs.replace_backends(self._interpreting, self._interpreted)
        inductor.align_random_numbers(undo)
        caches.stop_caching_graphs(undo)  # a cache's key does not cover a patch to the compiler

    def _interpreted(self, module: torch.fx.GraphModule, backend: graphs.Backend) -> Callable[..., Any]:
        """Replace a backend: return a function that runs the graph eagerly, and saves its inputs during `follow`."""
        interpret = graphs.interpreted(module)

        def run(*inputs: Any) -> Any:
            if self._following:
                kept = [copied(value) if isinstance(value, torch.Tensor) else value for value in inputs]
                runs = self._runs.setdefault(id(module), [])
                ambient = graphs.Ambient.now(self._device.type)
                running = sources.running(sys._getframe())
                runs[_MAX_RUNS_OF_A_GRAPH - 1 :] = [Execution(module, backend, kept, ambient, running)]
            return interpret(*inputs)

        return run

    def _call(self, driver: Driver, index: int, place: Place, recorder: OpTraceRecorder) -> None:
        """Run one call and its backward under `recorder`, and mark the wrong value if this call produces it."""
        is_last = index == place.call
        leaves = calls.leaves_of(driver, index)
        leaf = leaves.get(place.path.removesuffix(".grad"))
        with ExitStack() as hooks, dispatch.Listening(recorder.hear):
            if is_last and place.check == "gradients" and leaf is not None:
                hooks.callback(leaf.register_hook(torch.compiler.disable(recorder.end_at)).remove)
            call = calls.WatchedCall(driver, index, leaves, lambda gradient: {})
            output = call.forward()
            if is_last and place.check == "numerics":
                recorder.end_at(dict(trees.leaves(calls.picked(driver.workload, output), "output")).get(place.path))
            call.backward(output)

    def _trace(self, driver: Driver, place: Place) -> OpTrace:
        """Replay the passes up to the wrong value at `place`, and return the operator trace of the last one."""
        for _ in range(place.pass_index):
            for index in driver.one_pass(RECORDED_PASS_SEED):
                self._call(driver, index, place, OpTraceRecorder(self._sources, self._nodes))
            driver.restorer.learn()
        recorder = OpTraceRecorder(self._sources, self._nodes)
        self._following = True
        for index in driver.one_pass(RECORDED_PASS_SEED):
            self._call(driver, index, place, recorder)
            if index == place.call:
                break
        self._following = False
        if place.check == "state":
            index = END if place.call is None else place.call
            with tensors.unobserved():
                recorder.end_at(state.current_state(driver, index).get(Key("state", index, place.path)))
        return recorder.trace

    def _make_every_call(self, driver: Driver) -> None:
        """Run one pass, to save the inputs of its graphs. Later compiles then get their real backends again."""
        self._is_for_a_crash = self._following = True
        for index in driver.one_pass(RECORDED_PASS_SEED):
            driver.invoke(index)
        self._following = False
        self._interpreting.close()

    def follow(self, driver: Driver, request: protocol.Follow, *, compiled: bool) -> FollowedGraphs:
        """Trace the operators up to a wrong value, and in the compiled build find where they diverge from eager's.

        The eager build must go first: it saves its trace in a file, which the compiled build reads. A search for a
        crash needs only the compiled build.
        """
        self._sources = sources.Sources(driver.workload_tensors)
        file = self._folder / "eager.trail"
        origin = None
        if request.place == A_CRASH:
            self._make_every_call(driver)
        elif compiled:
            origin = divergence.origin(self._trace(driver, request.place), load(file), rtol_of(request.coarsest_dtype))
        else:
            save(self._trace(driver, request.place), file)
            return FollowedGraphs()
        self._executions = [execution for runs in self._runs.values() for execution in runs]
        faults = (fault for run in self._executions for fault in custom_operators.faults_in(run, self._sources))
        return FollowedGraphs(
            origin=origin,
            lines=tuple(len(graphs.lines_of(execution.module)) for execution in self._executions),
            operator_faults=tuple(dict.fromkeys(faults)),
        )

    def try_subgraph(self, request: protocol.TrySubgraph) -> protocol.SubgraphTried:
        """Compile a range of a graph's lines alone and compare it with eager, or write a script that does so."""
        execution = self._executions[request.execution]
        lines = graphs.lines_of(execution.module)[request.first : request.end]
        nodes = [node for line in lines for node in line]
        backend = execution.backend
        if request.without_inductor:
            backend = graphs.without_inductor()
        found = tuple(dict.fromkeys(self._sources.of(*execution.running, graphs.source_of(line[0])) for line in lines))
        if self._is_for_a_crash:
            crash = CrashTrial(execution, nodes)
            cause = crash.cause_of_crash(backend)
            shown = bool(request.script) and script.write_crash(
                crash, backend, cause, Path(request.script), request.seconds
            )
            return CrashTried(
                sources=found,
                backend=graphs.name_of(backend),
                script_shows_it=shown,
                cause=cause,
                in_backward=crash.in_backward,
            )
        trial = Trial(execution, nodes, request.backward)
        if request.script:
            shown = script.write(trial, backend, rtol_of(request.coarsest_dtype), Path(request.script), request.seconds)
            return protocol.SubgraphTried(script_shows_it=shown)
        return protocol.SubgraphTried(
            comparison=trial.compare(backend, request.coarsest_dtype, self._folder),
            sources=found,
            backend=graphs.name_of(backend),
        )
