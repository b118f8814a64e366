"""Running the builds of one case in workers, in turn with the other cases and runs on the device."""

import dataclasses
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from compile_gate.engine.cases.steps import Order
from compile_gate.engine.parallel import in_parallel
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.engine.timing import sampling
from compile_gate.engine.timing.control import Control
from compile_gate.engine.timing.interference import Interference
from compile_gate.engine.workers.device import cores
from compile_gate.engine.workers.process import Worker
from compile_gate.records import protocol
from compile_gate.records.cases import CaseSpec
from compile_gate.records.variants import COMPILED, Revision, Variant

# For each sample. It is longer when two revisions are compared, since that is where the verdict is made.
_TIMING_S, _PAIRED_TIMING_S = 0.8, 2.0
_MAX_COMPILE_THREADS = 8


class WorkerHost:
    """The `Host` of the commands. `logs` keeps the end of what each variant's workers printed."""

    def __init__(self, runner: Runner, spec: CaseSpec, load: protocol.Load, base: BaseRevision | None) -> None:
        self._runner, self._workspace, self._spec, self._base = runner, runner.workspace, spec, base
        self._loads = {Revision.CHANGE: load}
        self._folder = Path(tempfile.mkdtemp(dir=self._workspace.scratch))
        self._workers: list[Worker] = []
        self._alone = self._compiled_before = False
        self._cache_key = (spec.id, runner.key, runner.environment.torch)
        self.timeout_s = spec.timeout_s or self._workspace.project.config.timeout / 1e6
        self.waited_s = 0.0
        self.logs: dict[str, str] = {}

    def has_base(self) -> bool:
        if self._base and (load := self._base.find(self._spec)):
            self._loads[Revision.BASE] = load
        return Revision.BASE in self._loads

    def admit(self, alone: bool) -> None:
        began, self._alone = time.monotonic(), alone
        self._runner.admission.enter(self, alone)
        self.waited_s += time.monotonic() - began

    @contextmanager
    def _turn(self, lock: AbstractContextManager[None]) -> Iterator[None]:
        began = time.monotonic()
        with lock:
            self.waited_s += time.monotonic() - began
            yield

    def working(self) -> AbstractContextManager[None]:
        return self._turn(self._runner.turns.working())

    def start(self, variant: Variant) -> Sequence[Worker]:
        worker = self._workspace.launcher.start(self._loads[variant.revision], variant.label)
        self._workers.append(worker)
        return [worker]

    def _compile_threads(self) -> int:
        # On CUDA a pool of compile processes takes seconds to start, which only an empty cache repays.
        warm = not self._workspace.options.cold and self._workspace.cache.has("compiled/seen", *self._cache_key)
        if self._runner.machine.device != "cpu" and (warm or self._compiled_before):
            return 1
        return min(_MAX_COMPILE_THREADS, max(1, cores() // (1 if self._alone else self._runner.parallel)))

    def request(self, order: Order) -> protocol.Prepare:
        variant, cold = order.build.variant, self._workspace.options.cold
        return protocol.Prepare(
            case_id=self._spec.id,
            variant=variant,
            device=self._runner.machine.device,
            folder=str(self._folder),
            recorded=order.recorded,
            readings=order.readings,
            cache_dir=str(self._folder / f"cache-{variant.revision.name}" if cold else self._workspace.cache.compiled),
            compile_threads=self._compile_threads(),
            cold=cold,
            gpu_lock=self._runner.turns.gpu_lock,
        )

    def note_built(self, variant: Variant) -> None:
        if variant == COMPILED:
            self._compiled_before = True
            if not self._workspace.options.cold:
                self._workspace.cache.mark("compiled/seen", *self._cache_key)

    def time(self, timers: Mapping[sampling.TimedAs, sampling.Timer], tolerance: float) -> sampling.Sample:
        with self._turn(self._runner.turns.timing()):
            watch, control = Interference(self._runner.machine, self._workspace.launcher.pids()), Control()

            def between() -> None:
                watch.glance()
                control.glance()

            seconds = _PAIRED_TIMING_S if "base" in timers else _TIMING_S
            # A fifth of the tolerance is precise enough: beyond that, the spread between processes is what matters.
            sample = sampling.alternate(timers, tolerance / 5, seconds, between)
            return dataclasses.replace(sample, disturbances=watch.conclude(), control_us=control.conclude())

    def stop(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            if worker.failed or worker.name not in self.logs:
                self.logs[worker.name] = worker.log.text()
        try:
            # Ending a process is work too, and would disturb another case's timing.
            with self.working() if workers and not self._workspace.stop.is_set() else nullcontext():
                in_parallel(Worker.close, workers, len(workers))
        finally:
            self._runner.admission.leave(self)

    def close(self) -> None:
        try:
            self.stop()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
