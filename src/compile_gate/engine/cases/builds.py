"""The engine's handle on one build: a group of workers that all get the same requests, so that they stay in sync."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from typing import Any, Protocol

from compile_gate.engine.cases import rank_divergence
from compile_gate.schema import protocol
from compile_gate.schema.inputs import combined
from compile_gate.schema.measurement import Measurement, RankDivergence, of_ranks
from compile_gate.schema.sources import Share
from compile_gate.schema.values import Comparison

# CUDA graphs need three calls (warm-up, record and replay), and a pass may be a single call.
RECORDED_PASSES = 3
# This is enough for a workload that recompiles on every pass to reach Dynamo's recompile limit of 8.
MAX_PASSES = 12
_MIN_DRAWS = 16
_MAX_DRAWS = 64
_DRAWING_S = 5.0
_MAX_CALLS_IN_A_BLOCK = 2000
# Kernel times vary far less than wall time does, so a few passes are enough to measure them.
_DEVICE_TIMING_S = 0.05
_MIN_DEVICE_PASSES = 3
_MAX_DEVICE_PASSES = 15
_LONG_PASS_S = 1.0  # a pass longer than this runs enough kernels to be timed just once
_PHASES = ("factory", "first pass", "later passes")


class Member(Protocol):
    """One worker of a build. A request that does not succeed raises `WorkerError`."""

    def ask(self, request: protocol.Request, reply: Any, timeout_s: float, phase: str = "") -> Any: ...


class BuildGroup:
    """The workers of one build, one for each rank.

    Times are those of the slowest worker. Measurements and comparisons are kept for every worker.
    """

    def __init__(self, members: Sequence[Member], timeout_s: float) -> None:
        self.members = members
        self.timeout_s = timeout_s
        self.recorded_pass_s = 0.0
        self._last_block: protocol.Block | None = None
        self._other_graphs: RankDivergence | None = None

    def ask(self, request: protocol.Request, reply: Any, phase: str = "") -> list[Any]:
        """Send a request to every worker, and return their replies."""
        return [member.ask(request, reply, self.timeout_s, phase) for member in self.members]

    def start(self, request: protocol.Prepare, passes: int | None = None, *, draws: bool = False) -> protocol.Built:
        """Build the workload, run its first passes, and return the workers' merged reply.

        If `passes` is given, that many passes are run and recorded. Otherwise `RECORDED_PASSES` are recorded, and more
        are run until no worker compiles any more, up to `MAX_PASSES` in all. With `draws`, `draw` follows.
        """
        marks = [time.monotonic()]
        self.ask(request, None)
        marks.append(time.monotonic())
        for index in range(passes or MAX_PASSES):
            record = index < (passes or RECORDED_PASSES)
            reports = self.ask(protocol.RunPass(index=index, record=record), protocol.PassReport)
            self.recorded_pass_s = max(report.seconds for report in reports)
            if index == 0:
                marks.append(time.monotonic())
            if not passes and index + 1 >= RECORDED_PASSES and all(report.settled for report in reports):
                break
        if draws:
            self.draw()
        replies: list[protocol.Built] = self.ask(protocol.Finish(), protocol.Built)
        self._other_graphs = rank_divergence.of_graphs([reply.outline for reply in replies])
        spans = itertools.pairwise((*marks, time.monotonic()))
        seconds = {phase: round(end - began, 2) for phase, (began, end) in zip(_PHASES, spans, strict=True)}
        problems = [reply.recording_problem for reply in replies if reply.recording_problem]
        inputs = [reply.inputs for reply in replies if reply.inputs]
        return dataclasses.replace(
            replies[0],
            random=any(reply.random for reply in replies),
            footprint_bytes=self._footprint([reply.footprint_bytes for reply in replies]),
            recording_problem=problems[0] if problems else None,
            half_precision=any(reply.half_precision for reply in replies),
            repeats=all(reply.repeats for reply in replies),
            stateless=all(reply.stateless for reply in replies),
            uncached=any(reply.uncached for reply in replies),
            digest=" ".join(reply.digest for reply in replies) if all(reply.digest for reply in replies) else "",
            inputs=combined(inputs) if inputs else None,
            seconds=seconds,
        )

    def _footprint(self, worker_bytes: Sequence[int]) -> int:
        """Return the memory that the build takes on one device, given what each worker takes."""
        return sum(worker_bytes)

    def record_reference(self) -> None:
        self.ask(protocol.RecordReference(), None)

    def draw(self) -> None:
        """Run as many more passes without reseeding as time allows, to see how the random values are distributed."""
        affordable = int(_DRAWING_S / max(self.recorded_pass_s, 1e-6))
        self.ask(protocol.SampleRandom(passes=min(max(affordable, _MIN_DRAWS), _MAX_DRAWS)), None)

    def compare(self, request: protocol.Compare) -> Comparison:
        found: list[Comparison] = self.ask(request, Comparison)
        return of_ranks(found)

    def time_block(self, seconds: float) -> protocol.Block:
        """Time as many whole passes as fill `seconds`, and return the slowest worker's block.

        The first block is a single pass, which shows how long a pass takes.
        """
        passes = 1
        if self._last_block:
            calls = len(self._last_block.calls_us)
            pass_us = self._last_block.wall_us * calls
            fitting_passes = round(seconds * 1e6 / pass_us)
            passes = max(1, min(fitting_passes, _MAX_CALLS_IN_A_BLOCK // calls))
        blocks: list[protocol.Block] = self.ask(protocol.TimeBlock(passes=passes), protocol.Block, "timing")
        self._last_block = max(blocks, key=lambda block: block.wall_us)
        return self._last_block

    def start_profiler(self) -> None:
        self.ask(protocol.StartProfiler(), None, "starting the profiler")

    def time_on_device(self, rest: bool) -> protocol.DeviceTime:
        """Time the GPU kernels, and return the slowest worker's result, or one that reports a problem.

        `rest` asks for a pause after each pass, which keeps the GPU under its power cap.
        """
        assert self._last_block
        pass_s = self._last_block.wall_us * len(self._last_block.calls_us) / 1e6
        passes = min(max(round(_DEVICE_TIMING_S / pass_s), _MIN_DEVICE_PASSES), _MAX_DEVICE_PASSES)
        if pass_s > _LONG_PASS_S:
            passes = 1
        request = protocol.TimeOnDevice(passes=passes, rest=rest)
        times: list[protocol.DeviceTime] = self.ask(request, protocol.DeviceTime, "timing its kernels")
        return max(times, key=lambda device_time: (bool(device_time.problem), device_time.total_us))

    def read_quietly(self) -> None:
        """Have the workers profile the time of each source line. No other work may run on the device meanwhile."""
        self.ask(protocol.ReadQuietly(), None, "dividing its time among its lines")

    def run_probes(self) -> Measurement:
        """Run the probes, and return the measurement of all ranks."""
        found: list[Measurement] = self.ask(protocol.RunProbes(), Measurement)
        return dataclasses.replace(of_ranks(found), other_graphs=self._other_graphs)

    def describe(self) -> protocol.BuildDescription:
        found: list[protocol.BuildDescription] = self.ask(protocol.DescribeBuild(), protocol.BuildDescription)
        return found[0]

    def attribute_cost(self, quietly: bool) -> tuple[Share, ...]:
        """Profile a call's cost per source line on the first rank, the only rank for which a baseline stores it."""
        found: list[tuple[Share, ...]] = self.ask(
            protocol.AttributeCost(quietly=quietly), tuple[Share, ...], "dividing its cost among its lines"
        )
        return found[0]
