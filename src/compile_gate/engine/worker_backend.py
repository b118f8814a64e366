"""Runs the builds of one case in worker processes, sharing the device with other cases and other runs."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path

from compile_gate.engine.cache import share_tuning
from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.steps import Build, BuildRequest, TimeStep
from compile_gate.engine.parallel import in_parallel
from compile_gate.engine.ranks.group import RankGroup
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.engine.timing.case_lock import CaseLock
from compile_gate.engine.timing.interference import Interference
from compile_gate.engine.timing.samples import Sample, TimedAs, of_rounds
from compile_gate.engine.timing.sampling import Timers, add_device_times, take_wall_times
from compile_gate.engine.timing.worker_lock import WorkerLock
from compile_gate.engine.workers.admission import Need
from compile_gate.engine.workers.device import cores
from compile_gate.engine.workers.process import Worker
from compile_gate.schema import protocol
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.variants import COMPILED, EAGER, Revision, Variant
from compile_gate.text.wording import listed

_MAX_COMPILE_THREADS = 8


def _built_alike(ours: CaseSpec, theirs: CaseSpec) -> bool:
    """Whether two versions of a case agree on `eager_only`, `ranks` and `simulate`."""
    return (ours.eager_only, ours.ranks, ours.simulate) == (theirs.eager_only, theirs.ranks, theirs.simulate)


class WorkerBackend:
    """The `BuildBackend` that the command line uses, which runs each build in its own worker processes.

    `logs` keeps the end of what each variant's workers printed. If `traced` is set, the first build of the gated
    variant writes torch's traces to `trace_dir`, in case it fails.
    """

    def __init__(
        self, runner: Runner, case_config: CaseConfig, load: protocol.Load, base: BaseRevision | None, traced: bool
    ) -> None:
        self._runner = runner
        self._workspace = runner.workspace
        self._spec = case_config.spec
        self._base = base
        self._traced = Build(variant=case_config.subject) if traced else None
        self._loads = {Revision.CHANGE: load}
        self._ids = {Revision.CHANGE: case_config.spec.id}
        self._ids_in_base = case_config.ids_in_base
        self._process_group = case_config.process_group
        self._folder = Path(tempfile.mkdtemp(dir=self._workspace.scratch))
        self._gpus = 1
        if case_config.process_group == "nccl":
            self._gpus = case_config.spec.processes
        self._case_lock = CaseLock(runner.device_lock, self._gpus)
        self._workers: list[Worker] = []
        self._building: list[Future[protocol.Built]] = []
        self._alone = False
        self._compiled_before = False
        self._stopping = False
        self._base_is_tuned = False
        self.footprint_bytes = 0
        self._settled_bytes: list[int] = []  # what each live build takes, once it has settled
        self._explaining = case_config.explaining
        self._waits_for_memory = False
        self._cache_key = (case_config.spec.id, runner.key, runner.environment.torch)
        self.timeout_s = case_config.spec.timeout_s or self._workspace.project.config.timeout / 1e6
        self.trace_dir = self._folder / "traces"
        self.logs: dict[str, str] = {}
        self.inputs: dict[Variant, Inputs] = {}

    @property
    def waited_s(self) -> float:
        """Return the seconds so far in which the case waited for memory or the device, or had a worker paused."""
        return self._case_lock.waited_s

    def is_waiting(self) -> bool:
        return self._case_lock.waits.is_running

    def activity(self) -> str:
        """Return a progress line that says what the case is doing."""
        if self._waits_for_memory:
            doing = f"waiting for memory, held by {listed(self._runner.admission.others(self._spec.id)[:3])}"
        elif self.is_waiting():
            doing = f"waiting for its turn on the device, held by {self._runner.device_lock.holders()}"
        else:
            activities = [worker.doing for worker in self._workers]
            distinct = dict.fromkeys(filter(None, activities))
            doing = "; ".join(distinct)
        return f"{self._spec.id}: {doing or 'starting or stopping its builds'}"

    def has_base(self) -> bool:
        """Whether the base revision has a comparable version of the case. If so, remember how to load it."""
        if not self._base:
            return False
        found = self._base.find(self._ids_in_base, self._spec.suite_file)
        if found:
            load, spec = found
            if _built_alike(spec, self._spec):
                self._loads[Revision.BASE] = load
                self._ids[Revision.BASE] = spec.id
        return Revision.BASE in self._loads

    @property
    def _has_ranks_on_gpus(self) -> bool:
        """Whether the case runs several processes on GPUs.

        Such ranks cannot be paused: a collective's kernel keeps its GPU busy until every rank has arrived.
        """
        return self._spec.processes > 1 and self._runner.machine.device != "cpu"

    def admit(self, need: Need) -> None:
        """Wait until the device has enough memory for the case."""
        need = dataclasses.replace(need, alone=need.alone or self._has_ranks_on_gpus)
        self._alone = need.alone
        self._waits_for_memory = True
        with self._case_lock.waits.running():
            self._runner.admission.enter(self._spec.id, need)
        self._waits_for_memory = False

    def working(self) -> AbstractContextManager[None]:
        """Return the lock to hold while asking workers that cannot be paused. Any other worker has its own."""
        return self._case_lock.working() if self._has_ranks_on_gpus else nullcontext()

    def _while_ending(self) -> AbstractContextManager[None]:
        """Return the lock to hold while workers end, which would disturb another case's timing."""
        if self._has_ranks_on_gpus:
            return self.working()
        return self._case_lock.waits.waiting_for(self._runner.device_lock.using_cores())

    def in_background(self, work: Callable[[], protocol.Built]) -> Future[protocol.Built]:
        """Run `work` in a thread."""

        def locked_work() -> protocol.Built:
            with self.working():
                return work()

        thread = ThreadPoolExecutor(1)
        self._building.append(thread.submit(locked_work))
        thread.shutdown(wait=False)
        return self._building[-1]

    def _leave_if_memory_runs_out(self) -> None:
        """Kill the case's workers before they fill the host's memory. The case then starts again, alone."""
        if self._runner.admission.must_leave(self._spec.id):
            for worker in list(self._workers):
                worker.kill()

    def _make_pausable(self, worker: Worker) -> None:
        if not self._has_ranks_on_gpus:
            device_lock = self._runner.device_lock
            worker.hold = WorkerLock(device_lock, worker.pid, self._case_lock.waits, self._leave_if_memory_runs_out)

    def _worker(self, variant: Variant, name: str) -> Worker:
        load = self._loads[variant.revision]
        worker = self._workspace.launcher.start(load, name, self._runner.only_gpu, self._make_pausable)
        self._workers.append(worker)
        if self._stopping:
            worker.kill()
        return worker

    def start(self, variant: Variant) -> BuildGroup:
        """Start fresh workers for one build, one for each rank."""
        count = self._spec.processes
        if count == 1:
            return BuildGroup([self._worker(variant, variant.label)], self.timeout_s)
        workers = in_parallel(lambda rank: self._worker(variant, f"{variant.label}, rank {rank}"), range(count), count)
        root = Path(self._loads[variant.revision].tree.root)
        hang_s = self._workspace.project.config.hang_timeout / 1e6
        return RankGroup(workers, self.timeout_s, hang_s, root)

    def _compile_threads(self) -> int:
        """Return how many compile threads Inductor may use in one worker."""
        # On CUDA a pool of compile processes takes seconds to start, which pays off only when the cache is empty.
        warm = not self._workspace.options.cold and self._workspace.cache.has("compiled/seen", *self._cache_key)
        if self._runner.machine.device != "cpu" and (warm or self._compiled_before):
            return 1
        compiling = self._spec.processes
        if not self._alone and self._runner.machine.device == "cpu":
            compiling *= self._runner.parallel  # on a GPU, cases seldom compile their kernels at the same moment
        return min(_MAX_COMPILE_THREADS, max(1, cores() // compiling))

    def _cold_cache(self, revision: Revision) -> Path:
        return self._folder / f"cache-{revision.name}"

    def request(self, build_request: BuildRequest) -> protocol.Prepare:
        """Return the message that tells a worker to prepare a build.

        Under `--cold`, the base revision first gets the change's autotuning results, so that both choose the same
        kernels.
        """
        variant = build_request.build.variant
        cold = self._workspace.options.cold
        traced = build_request.build == self._traced
        if traced:
            shutil.rmtree(self.trace_dir, ignore_errors=True)
            self.trace_dir.mkdir()
        if cold and variant == of_base(COMPILED) and not self._base_is_tuned:
            self._base_is_tuned = True
            share_tuning(self._cold_cache(Revision.CHANGE), self._cold_cache(Revision.BASE))
        cache_dir = self._workspace.cache.compiled
        if cold:
            cache_dir = self._cold_cache(variant.revision)
        membership = None
        if self._process_group and self._spec.ranks:
            membership = protocol.Membership(backend=self._process_group, world_size=self._spec.ranks)
        return protocol.Prepare(
            case_id=self._ids[variant.revision],
            variant=variant,
            device=self._runner.machine.device,
            folder=str(self._folder),
            recorded=build_request.recorded,
            readings=build_request.readings,
            cache_dir=str(cache_dir),
            compile_threads=self._compile_threads(),
            cold=cold,
            pausable=not self._has_ranks_on_gpus,
            trace_dir=str(self.trace_dir) if traced else None,
            half_precision=build_request.half_precision,
            membership=membership,
            is_only_timed=build_request.build.sample > 0,
            plugin_builders=self._workspace.plugins.builders,
        )

    def note_built(self, variant: Variant, built: protocol.Built) -> protocol.Built:
        """Record what a finished build read and how much memory it took, and return `built`.

        A build of the base revision gets its `doubt` filled in instead: why it may not have run the base's own code.
        """
        self._settled_bytes.append(built.footprint_bytes)
        if len(self._settled_bytes) == len(self._building):
            self._runner.admission.measured(self._spec.id, sum(self._settled_bytes))
        if self._base and built.inputs and variant.revision is Revision.BASE:
            return dataclasses.replace(built, doubt=self._base.doubt(built.inputs))
        if built.inputs:
            self.inputs.setdefault(variant, built.inputs)
        if variant in (EAGER, COMPILED):
            self.footprint_bytes = max(self.footprint_bytes, built.footprint_bytes)
        if variant == COMPILED:
            self._compiled_before = True
            if not self._workspace.options.cold:
                self._workspace.cache.mark("compiled/seen", *self._cache_key)
        return built

    def quiet(self) -> AbstractContextManager[None]:
        """Return the lock that keeps all other work off the device while it is held."""
        return self._case_lock.timing()

    def time(self, timers: Mapping[TimedAs, Timers], step: TimeStep) -> Sample:
        """Take one timing sample. All other workers are paused for wall time, and those on the GPU for device time."""
        pids = self._workspace.launcher.pids
        watch = Interference(self._runner.machine, pids(), self._gpus)
        rounds = []
        for _ in range(step.rounds):
            with self.quiet():
                watch.resume(pids())
                rounds.append(take_wall_times(timers, step.tolerance, watch))
        if watch.cuda:
            with self.working():
                for series in timers.keys() - {"eager"}:
                    timers[series].start_profiler()
        # On a CPU and for `explain`, the time of each line is the host's.
        lock = self._case_lock.quiet_gpu if watch.cuda and not self._explaining else self.quiet
        with lock():
            watch.resume(pids())
            watch.wait_for_queued_kernels()
            return add_device_times(of_rounds(rounds), timers, watch)

    def stop(self) -> None:
        """End all workers, even those still building, keep their logs, and release the case's reserved memory."""
        if not all(future.done() for future in self._building):
            self._stopping = True
            for worker in list(self._workers):
                worker.kill()
            wait(self._building)
        workers = self._workers
        self._workers = []
        self._building = []
        self._settled_bytes = []
        self._stopping = False
        for worker in workers:
            if worker.failed or worker.name not in self.logs:
                self.logs[worker.name] = worker.log.text()
        try:
            lock: AbstractContextManager[None] = nullcontext()
            if workers and not self._workspace.stop.is_set():
                lock = self._while_ending()
            with lock:
                in_parallel(Worker.close, workers, len(workers))
        finally:
            self._runner.admission.leave(self._spec.id)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Show what the workers do in the progress lines during this block, and `close` at its end."""
        with self._workspace.heartbeat.watched(self.activity, self.is_waiting), closing(self):
            yield

    def close(self) -> None:
        """Remember the case's memory use for later runs, stop its workers, and remove its scratch folder."""
        if self.footprint_bytes:
            self._runner.note_footprint(self._spec.id, self.footprint_bytes)
        try:
            self.stop()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
