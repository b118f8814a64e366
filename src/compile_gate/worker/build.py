"""One variant of a case, built in this process. It does one step per request, and the engine sets the order."""

import dataclasses
import pkgutil
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from compile_gate.declare import Context, DeclarationError, Workload
from compile_gate.errors import GateError
from compile_gate.schema import protocol
from compile_gate.schema.measurement import GraphRuns, Measurement, Missing
from compile_gate.schema.variants import EAGER, REFERENCE, Precision, Trait, Variant
from compile_gate.torch_compat import caches, dynamo, graph_hashes, hooks, inductor, perturbation, precision
from compile_gate.worker import blame, builders, machine, ranks
from compile_gate.worker.device_turns import AskEngine, DeviceTurns
from compile_gate.worker.locating.minifier import Minifier
from compile_gate.worker.observers import outlines
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.observers.collectives import Journal
from compile_gate.worker.probes import about, device_time, memory, shares
from compile_gate.worker.probes.replay import BlindError, Replay
from compile_gate.worker.probes.timing import Stopwatch
from compile_gate.worker.suites import Case
from compile_gate.worker.values import compare, draws, reference, state
from compile_gate.worker.values.recorder import Recorder
from compile_gate.worker.values.recording import dtype_name, file_of
from compile_gate.worker.values.sketcher import OutputSketcher
from compile_gate.worker.variations import choosing, declaring, describing
from compile_gate.worker.variations.running import VariationRunner
from compile_gate.worker.workload.driver import SEED, Driver, WorkloadError, seed_everything, seed_new_generators


class RunningBuild:
    """One variant of a case, which answers the engine's requests to run, compare, time and probe it.

    Everything that it changes in the process is restored when `undo` closes. It calls `announce` with the name of each
    phase as that begins.
    """

    def __init__(
        self,
        undo: ExitStack,
        case: Case,
        request: protocol.Prepare,
        announce: Callable[[str], None],
        ask_engine: AskEngine | None = None,
    ) -> None:
        hooks.require("tensors")
        self._undo = undo
        self._case = case
        self._request = request
        self._variant = request.variant
        self._runs_in_torch = Trait.TORCH_KERNELS in case.spec.builder(request.variant).traits
        self._announce = announce
        self._device = torch.device(request.device)
        self._folder = Path(request.folder)
        self._turns = DeviceTurns(self._device, ask_engine)
        if ask_engine and self._device.type == "cuda":
            inductor.around_code_generation(undo, lambda: self._turns.taking("none"))
        inductor.around_autotuning(undo, lambda: self._turns.taking("alone"))
        self._observers = Observers(undo, self._device, lambda: self._turns.taking("none"), cold=request.cold)
        builders.enter(undo, self._variant)
        seed_new_generators(undo)
        self._perturbation = perturbation.PerturbedRounding()
        self._minifier: Minifier | None = None
        if request.locating:
            self._minifier = Minifier(undo, self._device, self._folder)
        self._fields: dict[str, Any] = {}
        self._unread = [reading for reading in request.readings if not reading.observed]
        self._missing: list[Missing] = []
        self._pass_s: list[float] = []
        self._paused_s: list[float] = []  # in each pass
        self._graph_runs: list[int] = []  # graph runs in the first pass, and in each pass since the build settled
        self._membership = request.membership
        self._journal = Journal(self._observers, request.membership)
        with self._turns.answering(), self._journal.writing():
            self._prepare(undo)

    def _call_factory(self) -> Workload:
        """Seed the random generators, call the case's factory and return its workload."""
        self._announce("factory")
        seed_everything(SEED)
        context = Context(self._device, self._variant.compiled, dict(self._case.compile_kwargs))
        if self._membership:
            context = dataclasses.replace(context, rank=self._membership.rank, world_size=self._membership.world_size)
        try:
            workload = self._case.factory(context, **self._case.params)
        except Exception as error:
            raise WorkloadError from error
        if not isinstance(workload, Workload):
            raise DeclarationError(f"{self._case.spec.location}: a factory returns a Workload, not {workload!r:.60}")
        return workload

    def _prepare(self, undo: ExitStack) -> None:
        """Create the workload, the function to call, and the driver and recorder for its passes."""
        began = time.perf_counter() - self._turns.waited_s
        workload = self._call_factory()
        factory_s = time.perf_counter() - self._turns.waited_s - began
        self._announce(self._case.spec.builder(self._variant).phase)
        compiled_in_factory_s = min(dynamo.seconds_compiling(), factory_s)  # Dynamo's figure includes pauses
        began = time.perf_counter() - self._turns.waited_s
        self._stopwatch = Stopwatch(undo, workload, self._device)
        function = builders.build(self._case, self._request, workload, self._observers)
        self._compiled_ahead_s = compiled_in_factory_s + time.perf_counter() - self._turns.waited_s - began
        if self._request.variation:
            self._announce("the declared calls")
            variation = self._request.variation
            workload = declaring.with_variation(undo, workload, function, variation, self._device, self._folder)
        self._driver = driver = Driver(workload, function, self._device, self._folder)
        backend = self._membership.backend if self._membership else None
        self._definition = about.definition(self._case, driver, backend)
        self._notes = about.OutputNotes(workload)
        self._start = state.start_digests(driver)
        self._sketcher: OutputSketcher | None = None
        if any(reading.field == "outputs" for reading in self._request.readings):
            self._sketcher = OutputSketcher(driver)
        # Contexts on this stack stay open until the recorded passes are over.
        self._while_recording = undo.enter_context(ExitStack())
        if self._variant.precision is Precision.WIDE:
            dtype = reference.dtype_for(reference.weight_elements(driver), self._request.half_precision)
            self._while_recording.enter_context(reference.widened(driver, dtype, own_build=True))
            driver.remember_start()
            self._while_recording.callback(driver.rewind)
            self._recorder = self._new_recorder(self._variant, self._request.recorded, dtype)
        else:
            undo.callback(driver.rewind)
            self._recorder = self._new_recorder(self._variant, self._request.recorded)
        if self._variant.precision is Precision.PERTURBED:
            hooks.require("reference")
            self._while_recording.enter_context(self._perturbation)
        if self._request.recorded:
            hooks.works("reference")  # without it, rounding could not be told from a fault later
        if self._variant == EAGER:
            self._while_recording.enter_context(precision.noting_autocasts(self._recorder.autocasts))

    def _new_recorder(
        self, variant: Variant, checks: frozenset[str], widened_to: torch.dtype | None = None
    ) -> Recorder:
        captures = self._observers.captures
        recorder = Recorder(self._driver, checks, self._folder, variant.label, lambda: captures.activity)
        recorder.recording.start = self._start
        recorder.recording.widened_to = dtype_name(widened_to) if widened_to else ""
        return recorder

    @property
    def traced_code(self) -> set[CodeType]:
        """The code objects that Dynamo has traced."""
        return self._observers.dynamo.traced_code

    @property
    def graph_hashes(self) -> set[str]:
        """The hashes of the graphs that this build has compiled."""
        return {graph.hash for graph in self._observers.dynamo.graphs}

    @cached_property
    def _variations(self) -> VariationRunner:
        return VariationRunner(self._undo, self._driver, self._observers, self._folder, self._recorder.coarsest_dtype)

    def answer(self, request: protocol.RequestToBuild) -> object:
        """Carry out one request, and return the reply."""
        if isinstance(request, protocol.TimeBlock):  # the engine holds the device lock for these three requests
            return self._time_block(request)
        if isinstance(request, protocol.TimeOnDevice):
            return device_time.measure(self._driver, request)
        if isinstance(request, protocol.ReadQuietly):
            for reading in self._unread:
                if reading.quiet:
                    self._read(reading, Replay(self._driver, self._observers, self._notes.outputs))
            self._unread = [reading for reading in self._unread if not reading.quiet]
            return None
        with self._turns.answering():
            match request:
                case protocol.RunPass():
                    return self._run_pass(request)
                case protocol.Finish():
                    return self._finish()
                case protocol.RecordReference():
                    self._record_reference()
                    return None
                case protocol.SampleRandom():
                    self._sample_random(request.passes)
                    return None
                case protocol.Compare():
                    self._announce("comparing values")
                    return compare.compare(self._folder, request, self._device)
                case protocol.StartProfiler():
                    device_time.start_profiler()
                    return None
                case protocol.RunProbes():
                    return self._run_probes()
                case protocol.AttributeCost():
                    hooks.require_for("shares")
                    return shares.read(Replay(self._driver, self._observers, self._notes.outputs))
                case protocol.DescribeBuild():
                    return describing.describe(self._driver, self._observers)
                case protocol.ListVariations():
                    return choosing.variations_of(
                        self._driver, self._observers, request, runs_in_torch=self._runs_in_torch
                    )
                case protocol.RunVariation():
                    return self._variations.run(request)
                case protocol.CompareVariation():
                    return self._variations.compare(request)
                case protocol.Follow() if self._minifier:
                    return self._minifier.follow(self._driver, request, compiled=self._variant.compiled)
                case protocol.TrySubgraph() if self._minifier:
                    return self._minifier.try_subgraph(request)
        raise GateError(f"The build is not ready for {type(request).__name__}.")

    def _file(self, kind: str) -> Path:
        """Return the path of this variant's file of the given kind, such as "values"."""
        return file_of(self._folder, self._variant, kind)

    def _before_call(self, pass_index: int, call: int) -> None:
        """Tell the engine and the observers which call is about to run."""
        phase = f"call {call + 1}"
        if pass_index:
            phase += f" of pass {pass_index + 1}"
        self._announce(phase)
        self._observers.dynamo.position = (pass_index, call)
        self._observers.captures.next_call()

    def _on_output(self, output: Any) -> None:
        self._notes.add(output)
        if self._sketcher:
            self._sketcher.add(output)

    def _run_pass(self, request: protocol.RunPass) -> protocol.PassReport:
        """Run one pass, and report its duration and whether the build has settled.

        A build has settled when a pass compiles and captures nothing, and reveals no new queue to restore.
        """
        observers = self._observers
        began = time.perf_counter()
        building = observers.building
        waited_before_s = self._turns.waited_s
        graph_runs = observers.count_graph_runs()
        self._notes = about.OutputNotes(self._driver.workload)
        self._perturbation.seed = request.index
        sketching = self._sketcher.watching() if self._sketcher else nullcontext()
        with sketching, self._journal.writing():
            in_calls_s = self._recorder.run(request.index, self._before_call, self._on_output, keep=request.record)
        found_queue = self._driver.restorer.learn()
        # If only the compiled build changes parameters that cannot be restored, the `state` check reports that.
        if self._driver.restorer.cannot_restore and not (self._variant.compiled and "state" in self._request.recorded):
            raise GateError("The calls change parameters that are too large to copy and restore. Set `grad=True`.")
        waited_s = self._turns.waited_s - waited_before_s
        self._pass_s.append(in_calls_s)
        self._paused_s.append(waited_s)
        settled = observers.building == building and not found_queue
        if settled or request.index == 0:
            self._graph_runs.append(graph_runs())
        else:
            del self._graph_runs[1:]
        return protocol.PassReport(settled=settled, seconds=time.perf_counter() - began - waited_s)

    def _finish(self) -> protocol.Built:
        """Save the recorded values, read the observers and return a summary of the settled build."""
        observers = self._observers
        observers.dynamo.position = None
        self._recorded_graphs = observers.captures.recorded  # timing and probes may record more
        self._announce("saving its values")
        self._recorder.save(self._file("values"))
        self._while_recording.close()
        ran_graphs = observers.dynamo.optimized_runs or observers.captures.replays
        must_be_eager = not self._variant.compiled and not self._case.spec.eager_only
        if ran_graphs and must_be_eager and not hooks.failed("force_eager"):
            raise GateError(
                "The eager build ran a compiled or captured graph, so there is nothing to compare with. "
                "Compile and capture only if `ctx.compiled`."
            )
        steady_s = min(self._pass_s)
        beyond_steady_s = (
            max(0.0, pass_s - paused_s - steady_s)
            for pass_s, paused_s in zip(self._pass_s, self._paused_s, strict=True)
        )
        observers.compile_s = self._compiled_ahead_s + sum(beyond_steady_s)
        for reading in self._request.readings:
            if reading.observed and self._variant.compiled:
                self._read(reading, observers)
        return protocol.Built(
            random=self._recorder.drew_random,
            footprint_bytes=memory.footprint(self._device),
            recording_problem=self._recorder.problem,
            half_precision=self._recorder.half_precision,
            repeats=self._recorder.recording.repeats,
            stateless=not self._driver.workload.grad and not self._driver.restorer.changes_tensors,
            uncached=bool(observers.code_hashes) and caches.skips_graph_cache(),
            digest=self._digest(),
            outline=outlines.read(observers) if ranks.several() else (),
        )

    def _digest(self) -> str:
        """Return a hash of a compiled build's graphs and code, or of an eager build's weights, inputs and outputs.

        It is empty if there is nothing to hash.
        """
        recording = self._recorder.recording
        parts = [*self.graph_hashes, *self._observers.code_hashes]
        if not self._variant.compiled and recording.passes:
            outputs = [leaf.digest for key, leaf in recording.passes[0].items() if key.check == "numerics"]
            parts = [*recording.start.values(), *outputs]
        return graph_hashes.of_all(parts) if parts else ""

    def _sample_random(self, passes: int) -> None:
        """Sample the random values of `passes` passes, then check the gradients by finite differences."""
        self._announce("sampling its randomness")
        draws.draw(self._recorder, passes, self._file("draws"))
        # With several ranks, the gradients come from every rank's loss, so one rank's forward cannot check them.
        if self._variant.precision is Precision.WIDE or ranks.several():
            return
        self._announce("holding its gradients against its forward")
        self._recorder.measure_slopes(compiled=self._variant.compiled)
        self._recorder.save_again(self._file("values"))

    def _record_reference(self) -> None:
        """Record the wider-precision reference in this eager process.

        That saves a process, a second copy of the weights, and the time to create both.
        """
        self._announce("recording the reference")
        dtype = reference.dtype_for(reference.weight_elements(self._driver), self._recorder.half_precision)
        try:
            with reference.widened(self._driver, dtype, own_build=False):
                recorder = self._new_recorder(REFERENCE, frozenset({"numerics"}), dtype)
                recorder.run(0, lambda pass_index, call: None, lambda output: None, keep=True)
                recorder.save(file_of(self._folder, REFERENCE))
        finally:
            if self._device.type == "cuda":
                torch.cuda.empty_cache()
        if recorder.problem:
            raise GateError(recorder.problem)

    def _time_block(self, request: protocol.TimeBlock) -> protocol.Block:
        """Time a block of passes, and note whether anything compiled during it."""
        compiles = self._observers.dynamo.activity
        block = self._stopwatch.block(self._driver, request.passes, self._observers.count_graph_runs)
        return dataclasses.replace(block, compiled_meanwhile=self._observers.dynamo.activity != compiles)

    def _read(self, reading: protocol.Reading, source: Observers | Replay) -> None:
        """Run one observer or probe, and store its result. If it fails, only the checks that need it are lost."""
        read = pkgutil.resolve_name(f"compile_gate.worker.{reading.source}")
        try:
            hooks.require_for(reading.field)
            value = read(source, reading.plugin) if reading.plugin else read(source)
        except hooks.HookError as error:
            self._missing += hooks.missing_for(error.hook, error.reason, reading.checks)
        except BlindError as error:
            self._missing += [
                Missing(check=check, reason=str(error), blind=True, users_code=error.users_code, fix=error.fix)
                for check in reading.checks
            ]
        except Exception as error:
            reason = blame.probe_failure(error)
            if isinstance(error, WorkloadError):
                self._driver.plain_pass()  # this raises if the workload fails without the probe too
            self._missing += [Missing(check=check, reason=reason, blind=True) for check in reading.checks]
        else:
            if value is not None and reading.plugin:
                self._fields.setdefault(reading.field, {})[reading.plugin.name] = value
            elif value is not None:
                self._fields[reading.field] = value

    def _run_probes(self) -> Measurement:
        """Run the remaining probes, and return the complete `Measurement`."""
        self._announce("counting")
        driver = self._driver
        observers = self._observers
        profile_file = None
        if self._request.trace_dir:
            profile_file = f"{self._request.trace_dir}/profile.json"
        replay = Replay(driver, observers, self._notes.outputs, profile_file, runs_in_torch=self._runs_in_torch)
        if self._sketcher:
            replay.sketched = partial(self._sketcher.result, self._recorder.coarsest_dtype, self._recorder.drew_random)
        for reading in self._unread:
            self._read(reading, replay)
        if "cudagraphs" in self._fields:
            self._fields["cudagraphs"] = dataclasses.replace(self._fields["cudagraphs"], recorded=self._recorded_graphs)
        captured_by_hand = observers.captures.captures and driver.workload.self_compiled
        graph_runs = GraphRuns(
            first=self._graph_runs[0],
            later=tuple(sorted({*self._graph_runs[1:], *replay.graph_runs})),
            rebuilt=bool(observers.dynamo.recompiles or captured_by_hand),
            random=self._recorder.drew_random,
        )
        measurement = Measurement(
            environment=machine.environment(self._device),
            definition=self._definition,
            calls=len(driver.calls),
            about=about.describe(driver, self._notes),
            graph_runs=graph_runs if self._variant.compiled else None,
            missing=tuple(self._missing),
            **self._fields,
        )
        return hooks.with_failures(measurement)
