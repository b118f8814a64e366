"""One side of a case, alive in a worker: built, run until steady, then timed and counted on request."""

import dataclasses
import gc
import os
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from compile_gate.declare import Context, DeclarationError, Workload
from compile_gate.measure import frames, imports, machine
from compile_gate.measure.gpu_turns import GpuTurns
from compile_gate.measure.internals import dynamo, inductor, precision
from compile_gate.measure.observers import breaks, cudagraphs, fallback
from compile_gate.measure.observers import recompiles as recompile_probe
from compile_gate.measure.probes import about, flops, memory, profile
from compile_gate.measure.probes.timing import Stopwatch
from compile_gate.measure.suites import Suite
from compile_gate.measure.values import randomness
from compile_gate.measure.values.recorder import RECORDED_PASSES, Recorder
from compile_gate.measure.workload.driver import SEED, Driver, WorkloadError, seed_everything
from compile_gate.records import protocol
from compile_gate.records.errors import GateError
from compile_gate.records.measurement import CompileCost, Measurement, Missing
from compile_gate.records.names import RIGHT, TIMED
from compile_gate.records.wording import quote

T = TypeVar("T")
# Enough for a workload that compiles on every pass to reach Dynamo's limit of 8.
MAX_PASSES = 12
_PROFILED = frozenset({"fallback", "kernels", "memory", "host_syncs", "cudagraphs"})


class RunningBuild:
    def __init__(self, suite: Suite, request: protocol.Build, announce: Callable[[str], None]) -> None:
        self._suite, self._request, self._announce = suite, request, announce
        self._case = suite.cases[request.case_id]
        self._compiled = request.role in ("compiled", "aligned")
        self._device = torch.device(request.device)
        self._missing: list[Missing] = []
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._turns = GpuTurns(request.gpu_lock)
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": request.cache_dir, "TRITON_CACHE_DIR": f"{request.cache_dir}/triton"}
        inductor.configure(request.compile_threads, aligned_random=request.role == "aligned")
        if request.trace_dir:
            dynamo.trace_to(request.trace_dir)
        self._watch = dynamo.Watch(lambda: self._turns.taking("none"))
        self._graph_notes = inductor.watch_cudagraphs()
        self._captures = memory.Captures(self._device)
        inductor.around_autotuning(lambda: self._turns.taking("alone"))
        self._warnings = fallback.listen_to_warnings()
        if not self._compiled:
            torch.compiler.set_stance("force_eager")

    def _make(self) -> Driver:
        self._announce("factory")
        seed_everything(SEED)
        context = Context(self._device, self._compiled, dict(self._case.compile_kwargs))
        try:
            workload = self._case.factory(context, **self._case.params)
        except Exception as error:
            raise WorkloadError from error
        if not isinstance(workload, Workload):
            raise DeclarationError(f"{self._case.spec.location}: a factory returns a Workload, not {workload!r:.60}")
        self._stopwatch = Stopwatch(workload, self._device)
        function = workload.fn
        if self._compiled and not workload.self_compiled:
            function = torch.compile(function, **self._case.compile_kwargs)
        return Driver(workload, function, self._device)

    def settle(self) -> protocol.Built:
        """Make the recorded passes, and more until one compiles nothing."""
        request, watch = self._request, self._watch
        with self._turns.taking("shared"), ExitStack() as stack:
            self._driver = driver = self._make()
            in_factory_s = dynamo.seconds_compiling()
            if request.role == "reference":
                stack.enter_context(precision.in_float64(driver.holdings.all_tensors()))
                driver.remember_start()
            recorded = request.checks & set(RIGHT) if request.folder else frozenset()
            self._recorder = recorder = Recorder(driver, recorded, lambda: self._captures.activity)
            if request.role == "eager":
                stack.enter_context(precision.noting_autocasts(recorder.autocasts))
            pass_s: list[float] = []
            for number in range(MAX_PASSES):
                activity, waited_s = watch.activity, self._turns.waited_s
                seconds = recorder.run(number, self._before_call, keep=number < RECORDED_PASSES)
                pass_s.append(seconds - (self._turns.waited_s - waited_s))
                if number + 1 >= RECORDED_PASSES and watch.activity == activity:
                    break
            watch.position = None
            self._announce("saving its values")
            if request.folder:
                recorder.save(Path(request.folder, f"{request.role}.pt"))
            compile_s = in_factory_s + max(0.0, sum(pass_s) - len(pass_s) * min(pass_s))
            self._measurement = self._read(compile_s)
        imports.prove_revision(self._suite.tree)
        if not self._compiled and not self._case.spec.eager_only and (watch.optimized_runs or self._captures.replays):
            raise GateError(
                "The eager build ran a compiled or captured graph, so there is nothing to compare with. "
                "Compile and capture only if `ctx.compiled`."
            )
        inductor.stop_compile_pool()
        gc.freeze()
        return protocol.Built(
            measurement=self._measurement, random=recorder.drew_random, footprint_bytes=memory.footprint(self._device)
        )

    def _before_call(self, number: int, index: int) -> None:
        self._announce(f"call {index + 1}" + (f" of pass {number + 1}" if number else ""))
        self._watch.position = (number, index)
        self._captures.next_call()

    def _probe(self, checks: frozenset[str] | set[str], probe: Callable[[], T]) -> T | None:
        """Run a probe if one of its checks is wanted. If it breaks, those checks are blind, not passed."""
        if not (wanted := sorted(checks & self._request.checks)):
            return None
        try:
            return probe()
        except (WorkloadError, DeclarationError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            traceback.print_exc()
            reason = f"its probe raised {quote(frames.headline(f'{type(error).__name__}: {error}'))}"
            self._missing += [Missing(check=check, reason=reason, blind=True) for check in wanted]
            return None

    def _read(self, compile_s: float) -> Measurement:
        watch, driver = self._watch, self._driver
        measurement = Measurement(
            environment=machine.environment(self._device, imports.packages()),
            definition=about.definition(self._case, driver, self._recorder.signature),
            about=about.describe(driver, self._recorder.outputs),
            custom=self._probe({"custom"}, lambda: about.metrics(driver.workload, self._recorder.outputs)),
        )
        if self._compiled:
            cost = CompileCost(
                graphs=len(watch.graphs),
                ops=sum(graph.ops for graph in watch.graphs),
                guards=sum(graph.guards for graph in watch.graphs),
                time_s=round(compile_s, 2),
                cold=self._request.cold,
                autotuned=any(graph.autotuned for graph in watch.graphs),
            )
            ran = bool(watch.runs_in_calls or self._captures.replays)
            measurement = dataclasses.replace(
                measurement,
                compile_cost=cost,
                graph_breaks=self._probe({"graph_breaks"}, lambda: breaks.sites(watch.breaks)),
                recompiles=self._probe({"recompiles"}, lambda: recompile_probe.by_call(watch.recompiles)),
                unsettled=self._probe({"recompiles"}, lambda: recompile_probe.unsettled(watch)),
                fallbacks=self._probe({"fallback"}, lambda: fallback.faults(watch, ran, self._warnings)) or (),
            )
        return dataclasses.replace(measurement, missing=tuple(self._missing))

    def draw(self, request: protocol.Draw) -> None:
        self._announce("sampling its randomness")
        with self._turns.taking("shared"):
            randomness.draw(self._recorder, Path(request.folder, f"{self._request.role}.draws.pt"))

    def time_block(self, request: protocol.TimeBlock) -> protocol.Block:
        activity = self._watch.activity
        block = self._stopwatch.block(self._driver, request.seconds)
        return dataclasses.replace(block, compiled_meanwhile=self._watch.activity != activity)

    def count(self, request: protocol.Count) -> Measurement:
        self._announce("profiling")
        found: dict[str, Any] = {}
        checks, cuda = self._request.checks, self._device.type == "cuda"
        subject = self._compiled or self._case.spec.eager_only
        observe = partial(profile.observe, self._driver, self._watch, self._captures, request.trace_file)
        with self._turns.taking("shared"):
            seen = self._probe(_PROFILED if subject else {"kernels", "memory"}, observe)
            if cuda and subject and checks & TIMED and not checks & _PROFILED:
                with suppress(Exception):  # it tells whether the GPU waits for the host, which is otherwise assumed
                    seen = observe()
            if not self._compiled:
                found["flops"] = self._probe({"flops"}, lambda: flops.count(self._driver))
        if seen:
            found["profile"] = seen.profile
            found["kernels"] = seen.kernels if "kernels" in checks else None
            found["memory"] = seen.memory if "memory" in checks else None
            found["host_syncs"] = seen.syncs if cuda and "host_syncs" in checks else None
        if seen and self._compiled:
            found["coverage"] = seen.coverage if "fallback" in checks else None
            if cuda and "cudagraphs" in checks:
                found["cudagraphs"] = cudagraphs.summarize(self._graph_notes, seen.replays_per_call)
        return dataclasses.replace(self._measurement, missing=tuple(self._missing), **found)
