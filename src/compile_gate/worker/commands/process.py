"""The observers in one process of a command, which run from its first compile until it exits."""

import re
import resource
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from compile_gate.schema.commands import ProcessReport
from compile_gate.schema.measurement import Anatomy, BreakCost, Coverage, Event, Measurement, Memory, PerTest, Region
from compile_gate.schema.trees import Tree
from compile_gate.schema.values import rtol_of
from compile_gate.system.platforms import max_rss_bytes
from compile_gate.torch_compat import caches, compile_times, cuda_graphs, frames, hooks, inductor
from compile_gate.torch_compat.dynamo import Graph
from compile_gate.worker import imports, machine
from compile_gate.worker.observers import breaks, compile_cost, cudagraphs, fallback, inputs, recompiles, shapes
from compile_gate.worker.observers.attached import Observers


def _anatomy(observers: Observers) -> Anatomy:
    """Return the graph breaks and compile times for `explain`. A command is not profiled, so it has no run times."""
    costs = (
        BreakCost(
            event=event,
            eager_time=0,
            page=compile_times.page_for_break(event.kind),
            met=max((frame.runs for frame in compiles), default=0),
        )
        for event, compiles in breaks.sites(observers)
    )
    return Anatomy(
        compiled_time=None, shares=(), breaks=tuple(costs), compiles=tuple(compile_times.by_frame(since_s=0))
    )


def _peak_cpu_bytes() -> int:
    """Return this process's peak resident CPU memory, in bytes.

    Linux's `ru_maxrss` starts from the parent's peak, so it is only the fallback.
    """
    with suppress(OSError):
        status = Path("/proc/self/status").read_text()
        peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
        return peak_kib * 2**10
    return max_rss_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


class ObservedProcess:
    """The observers attached to this process, from which it makes its report."""

    def __init__(self, settings: dict[str, Any], at_start: Collection[str]) -> None:
        self._settings = settings
        self._undo = ExitStack()
        self._tree = Tree(**settings["tree"])
        self._cuda_peak_bytes = 0
        frames.set_root(Path(self._tree.root))
        imports.count_from(at_start)
        imports.note_the_script()
        inductor.forget_shapes_between_runs()
        caches.extend_keys(self._undo)
        if settings["aligned"]:
            inductor.try_aligning_random_numbers(self._undo)
        self.observers = Observers(self._undo, torch.device(settings["device"]), cold=settings["cold"], passive=True)
        self.observers.dynamo.position = (0, 0)
        cuda_graphs.report_peaks(self._undo, self._note_peak)

    def _note_peak(self, peak_bytes: int) -> None:
        """Remember a peak of GPU memory that the script is about to reset."""
        self._cuda_peak_bytes = max(self._cuda_peak_bytes, peak_bytes)

    @property
    def graphs(self) -> list[Graph]:
        """The graphs that were compiled so far."""
        return self.observers.dynamo.graphs

    @property
    def traced_code(self) -> set[CodeType]:
        return self.observers.dynamo.traced_code

    def detach(self) -> None:
        self._undo.close()

    def _memory(self) -> Memory:
        """Return the highest peak of any GPU's memory, or the peak of CPU memory if no GPU was used."""
        gpu_peaks = [self._cuda_peak_bytes]
        if torch.cuda.is_initialized():
            gpu_peaks += map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))
        peak = max(gpu_peaks) or _peak_cpu_bytes()
        return Memory(peak_bytes=peak, working_bytes=peak)

    def _measurement(
        self, regions: tuple[Region, ...], tests: dict[str, PerTest], late_compiles: tuple[Event, ...] | None
    ) -> Measurement:
        observers = self.observers
        device = self._settings["device"] if torch.cuda.is_initialized() else "cpu"
        anatomy = None
        if self._settings["explaining"] and hooks.works("compile_metrics"):
            anatomy = _anatomy(observers)
        missing = []
        if hooks.failed("graphs"):  # only the graphs show the dtype, which sets the tolerance of printed numbers
            missing = hooks.missing_for("graphs", hooks.reason_of("graphs"), ("numerics", "outputs"))
        measurement = Measurement(
            environment=machine.environment(torch.device(device)),
            fallbacks=fallback.read(observers),
            coverage=Coverage(
                graph_runs=observers.dynamo.runs, outside_ops=None, inside_ops=observers.dynamo.ops_run, regions=regions
            ),
            graph_breaks=breaks.read(observers),
            recompiles=recompiles.by_function(observers),
            shapes=shapes.read(observers),
            cudagraphs=cudagraphs.summarize(
                observers.graph_notes, observers.captures.replays, observers.captures.recorded
            ),
            compile_cost=compile_cost.read(observers),
            memory=self._memory(),
            anatomy=anatomy,
            late_compiles=late_compiles,
            tests=tests,
            missing=tuple(missing),
        )
        return hooks.with_failures(measurement)

    def _coarsest_dtype(self) -> str:
        """Return the least precise dtype that the graphs compute in, which sets the tolerance of printed numbers."""
        dtypes = {dtype for graph in self.graphs for dtype in graph.dtypes}
        if torch.cuda.is_initialized():
            has_convolution = any("conv" in name for graph in self.graphs for name, _ in graph.operators)
            if has_convolution or machine.allows_tf32():  # cuDNN's convolutions use TF32 by default
                dtypes.add("float16")  # TF32 has float16's 10-bit mantissa
        return max(["float32", *dtypes], key=rtol_of)

    def report(
        self, rank: int, regions: tuple[Region, ...], tests: dict[str, PerTest], late_compiles: tuple[Event, ...] | None
    ) -> ProcessReport:
        """Return what the observers have seen so far."""
        imports.prove_revision(self._tree)
        return ProcessReport(
            rank=rank,
            measurement=self._measurement(regions, tests, late_compiles),
            coarsest_dtype=self._coarsest_dtype(),
            packages=imports.packages(imports.modules()),
            inputs=inputs.loaded() if self._tree.instead_of else None,
        )
