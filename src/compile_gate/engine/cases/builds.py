"""The workers of one case: building its sides, timing them, and what is asked of them in between."""

import dataclasses
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from compile_gate.engine.timing import sampling
from compile_gate.engine.timing.control import Control
from compile_gate.engine.timing.interference import Interference
from compile_gate.engine.timing.turns import Turns
from compile_gate.engine.workers.device import cores
from compile_gate.engine.workers.process import Worker, WorkerError
from compile_gate.engine.workspace import Workspace, in_parallel
from compile_gate.records import protocol
from compile_gate.records.cases import CaseSpec
from compile_gate.records.protocol import Block, Built, Load, Machine, Role

# For each process; longer when two revisions are compared, since that is where the verdict is made.
_TIMING_S, _PAIRED_TIMING_S = 0.8, 2.0


@dataclass(frozen=True)
class Site:
    """Where cases run. `parallel` is how many run at once."""

    workspace: Workspace
    machine: Machine
    runner: str
    turns: Turns
    parallel: int


@dataclass(frozen=True)
class Side:
    """One build to make. `name` is its place in a sample: "subject", "eager" or "base"."""

    name: str
    role: Role
    load: Load
    record: bool = False

    @property
    def label(self) -> str:
        return f"{self.role} build" + (" of the base revision" if self.load.tree.instead_of else "")


@dataclass(frozen=True)
class Live:
    side: Side
    worker: Worker
    built: Built


class SideError(Exception):
    def __init__(self, side: Side, error: WorkerError) -> None:
        super().__init__(str(error))
        self.side, self.error = side, error


class Builds:
    def __init__(self, site: Site, spec: CaseSpec, checks: frozenset[str]) -> None:
        self._site, self._spec, self._checks = site, spec, checks
        self._timeout_s = spec.timeout_s or site.workspace.project.config.timeout / 1e6
        self.folder = Path(tempfile.mkdtemp(dir=site.workspace.scratch))
        self._live: list[Worker] = []
        self.logs: dict[str, str] = {}
        self.footprint_bytes = 0
        self.compiled_while_timed = False
        self.waited_s = 0.0

    @contextmanager
    def _turn(self, lock: AbstractContextManager[None]) -> Iterator[None]:
        began = time.monotonic()
        with lock:
            self.waited_s += time.monotonic() - began
            yield

    def _request(self, side: Side, trace_dir: Path | None) -> protocol.Build:
        workspace, cuda = self._site.workspace, self._site.machine.device != "cpu"
        cold = workspace.options.cold
        # On CUDA a pool of compile processes takes seconds to start, which only an empty cache repays.
        seen = (self.folder / "built").exists() or (not cold and workspace.cache.has("compiled/seen", *self._key))
        cache = self.folder / f"cache-{bool(side.load.tree.instead_of)}" if cold else workspace.cache.compiled
        return protocol.Build(
            case_id=self._spec.id,
            role=side.role,
            device=self._site.machine.device,
            checks=self._checks,
            cache_dir=str(cache),
            compile_threads=1 if cuda and seen else min(8, max(1, cores() // self._site.parallel)),
            cold=cold,
            folder=str(self.folder) if side.record else None,
            gpu_lock=self._site.turns.gpu_lock,
            trace_dir=str(trace_dir) if trace_dir else None,
        )

    @property
    def _key(self) -> tuple[object, ...]:
        environment = self._site.machine.environment
        return self._spec.id, self._site.runner, environment and environment.torch

    def _build(self, side: Side, trace_dir: Path | None) -> Live:
        try:
            worker = self._site.workspace.launcher.start(side.load, side.label)
            self._live.append(worker)
            built: Built = worker.ask(self._request(side, trace_dir), Built, self._timeout_s)
        except WorkerError as error:
            self.logs[side.label] = error.log
            raise SideError(side, error) from None
        self.footprint_bytes = max(self.footprint_bytes, built.footprint_bytes)
        if side.role == "compiled":
            (self.folder / "built").touch()
            if not self._site.workspace.options.cold:
                self._site.workspace.cache.mark("compiled/seen", *self._key)
        return Live(side, worker, built)

    @contextmanager
    def running(self, sides: Sequence[Side], trace_dir: Path | None = None) -> Iterator[list[Live]]:
        """The sides, built at once. If several fail, the first in order is the one reported."""
        try:
            with self._turn(self._site.turns.working()):
                lives = in_parallel(lambda side: self._build(side, trace_dir), sides, len(sides))
            yield lives
        finally:
            workers, self._live = self._live, []
            for worker in workers:
                self.logs.setdefault(worker.name, worker.log.text())
            if self._site.workspace.stop.is_set():
                in_parallel(Worker.close, workers, len(workers))
            else:
                with self._turn(self._site.turns.working()):  # tearing down is work too
                    in_parallel(Worker.close, workers, len(workers))

    def _ask(self, live: Live, request: protocol.Request, reply: Any, phase: str) -> Any:
        try:
            return live.worker.ask(request, reply, self._timeout_s, phase)
        except WorkerError as error:
            self.logs[live.side.label] = error.log
            raise SideError(live.side, error) from None

    def ask(self, lives: Iterable[Live], request: protocol.Request, reply: Any, phase: str = "") -> list[Any]:
        with self._turn(self._site.turns.working()):
            return in_parallel(lambda live: self._ask(live, request, reply, phase), lives, cores())

    def _timer(self, live: Live) -> sampling.Timer:
        def block(seconds: float) -> Block:
            found: Block = self._ask(live, protocol.TimeBlock(seconds=seconds), Block, "timing")
            self.compiled_while_timed |= found.compiled_meanwhile
            return found

        return block

    def time(self, lives: Sequence[Live], tolerance: float) -> sampling.Sample:
        timers = {live.side.name: self._timer(live) for live in lives}
        with self._turn(self._site.turns.timing()):
            watch, control = Interference(self._site.machine, self._site.workspace.launcher.pids()), Control()

            def between() -> None:
                watch.glance()
                control.glance()

            seconds = _PAIRED_TIMING_S if "base" in timers else _TIMING_S
            # A fifth of the tolerance: beyond that, the spread between processes is what matters.
            sample = sampling.alternate(timers, tolerance / 5, seconds, between)
            return dataclasses.replace(sample, disturbances=watch.conclude(), control_us=control.conclude())

    def room_for(self, workers_each: int) -> int:
        """How many more samples' workers may live at once, as cores and memory allow."""
        memory = self._site.machine.memory_bytes or psutil.virtual_memory().total
        by_memory = memory // 2 // max(1, self.footprint_bytes)
        return max(1, min(cores() * 2, by_memory) // self._site.parallel // workers_each)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
