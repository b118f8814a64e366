"""How cases share a machine: who is paused for whom, what is not compiled again, and `--device all`."""

import dataclasses
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from types import SimpleNamespace

import psutil
import pytest
from support import UNTIMED

from compile_gate.config.project import find_project
from compile_gate.engine import run as gate_run
from compile_gate.engine.options import Options
from compile_gate.engine.timing import wait_clock, worker_lock
from compile_gate.engine.timing.device_lock import DeviceLock
from compile_gate.engine.timing.samples import Sample, of_rounds
from compile_gate.engine.timing.wait_clock import WaitClock
from compile_gate.engine.timing.worker_lock import WorkerLock
from compile_gate.engine.workers import device, free_memory
from compile_gate.engine.workers.process import Cancelled
from compile_gate.report.terminal import TerminalProgress
from compile_gate.schema.protocol import Machine
from compile_gate.system import locks

GPUS = ("GPU-a", "GPU-b")
ONLY_TIME = ("--only", "latency")


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


def is_paused(process):
    return process.status() == psutil.STATUS_STOPPED


@pytest.fixture
def busy_worker(tmp_path, monkeypatch):
    """Starts a process that answers a request for ever, and returns it with the compiler that it started."""
    monkeypatch.setenv("COMPILE_GATE_LOCKS", str(tmp_path))
    stop = threading.Event()

    def start(uuid, use):
        worker = psutil.Popen(["sh", "-c", "sleep 600 & wait"], start_new_session=True, stdout=subprocess.DEVNULL)
        assert eventually(worker.children)
        processes = [worker, *worker.children()]
        hold = WorkerLock(lock_of(uuid, stop), worker.pid, WaitClock(), watch=lambda: None)
        is_working = threading.Event()

        def answer():
            with suppress(Cancelled), hold.working():
                hold.switch(use)
                is_working.set()
                while not stop.wait(0.01):
                    hold.give_way()

        thread = threading.Thread(target=answer)
        thread.start()
        for action in (worker.wait, *(process.kill for process in processes), thread.join, stop.set):
            undo.callback(action)
        assert is_working.wait(60)
        return processes, hold

    with ExitStack() as undo:
        yield start


@pytest.fixture
def clock(tmp_path, monkeypatch):
    """A clock for a worker's locks, which stands still until the test sets it."""
    monkeypatch.setenv("COMPILE_GATE_LOCKS", str(tmp_path))
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    for module in (worker_lock, wait_clock):
        monkeypatch.setattr(module, "time", clock)
    return clock


def lock_of(uuid, stop=None, neighbours=()):
    return DeviceLock(Machine(device="cuda:0", uuid=uuid), stop or threading.Event(), neighbours)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("wanted", "neighbours", "gpu", "use", "paused"),
    [
        ("timing", (), "GPU-a", "none", True),
        ("timing", (), "GPU-a", "shared", True),
        ("quiet_gpu", (), "GPU-a", "shared", True),
        ("quiet_gpu", (), "GPU-a", "none", False),
        ("timing", (), "GPU-b", "shared", False),
        ("timing", GPUS, "GPU-b", "none", True),
        ("timing", GPUS, "GPU-b", "alone", True),
        ("quiet_gpu", GPUS, "GPU-b", "shared", False),
    ],
)
def test_timing_pauses_the_workers_that_would_disturb_it_and_no_others(
    busy_worker, wanted, neighbours, gpu, use, paused
):
    processes, hold = busy_worker(gpu, use)
    with getattr(lock_of("GPU-a", neighbours=neighbours), wanted)():
        assert eventually(lambda: [is_paused(process) for process in processes] == [paused] * 2)
    assert eventually(lambda: not any(map(is_paused, processes)))
    assert (hold.waited_s > 0) == paused


@pytest.mark.unit
def test_an_autotuner_pauses_the_workers_on_its_gpu_but_not_those_that_compile(busy_worker):
    (running, _), _ = busy_worker("GPU-a", "shared")
    (compiling, _), _ = busy_worker("GPU-a", "none")
    (autotuning, _), _ = busy_worker("GPU-a", "alone")
    assert eventually(lambda: [is_paused(process) for process in (running, compiling, autotuning)] == [1, 0, 0])


@pytest.mark.unit
@pytest.mark.parametrize(
    ("paused_s", "ran_s", "gives_way"), [(0.6, 0.2, False), (0.6, 0.4, True), (60, 0.2, False), (60, 1, True)]
)
def test_an_autotuner_cannot_keep_a_worker_off_the_gpu(clock, monkeypatch, paused_s, ran_s, gives_way):
    signals = []
    monkeypatch.setattr(worker_lock, "signal_worker", lambda pid, number: signals.append(number))
    lock = lock_of("GPU-a")
    hold = WorkerLock(lock, 0, WaitClock(), watch=lambda: None)

    def end_the_benchmark():
        eventually(lambda: signals)
        clock.monotonic = lambda: paused_s
        benchmark.close()

    with ThreadPoolExecutor() as pool, ExitStack() as benchmark:
        benchmark.enter_context(lock.quiet_gpu())
        pool.submit(end_the_benchmark)
        with hold.working():
            pool.submit(benchmark_once, lock)
            assert eventually(lambda: locks.is_wanted(lock.gpu_path))
            clock.monotonic = lambda: paused_s + ran_s
            hold.give_way()
    assert signals.count(signal.SIGSTOP) == 1 + gives_way


def benchmark_once(lock):
    with lock.quiet_gpu():
        pass


@pytest.mark.unit
@pytest.mark.parametrize("afterwards", ["shared", "none"])
@pytest.mark.parametrize(("tuned_s", "idle_s", "keeps_it"), [(0.1, 0.01, True), (0.1, 0.1, False), (0.6, 0, False)])
def test_an_autotuner_keeps_the_gpu_between_close_benchmarks_for_one_turn(clock, afterwards, tuned_s, idle_s, keeps_it):
    stop = threading.Event()
    stop.set()  # so that any wait raises
    lock = lock_of("GPU-a", stop)
    hold = WorkerLock(lock, 0, WaitClock(), watch=lambda: None)
    with hold.working():
        hold.switch("alone")
        clock.monotonic = lambda: 0.4 * tuned_s
        hold.switch(afterwards)
        hold.switch("alone")  # the next benchmark does not begin a new turn
        clock.monotonic = lambda: tuned_s
        hold.switch(afterwards)
        clock.monotonic = lambda: tuned_s + idle_s
        hold.give_way()
        with pytest.raises(Cancelled) if keeps_it else nullcontext(), lock.working():
            pass


@pytest.mark.unit
def test_a_newcomer_asks_for_a_wanted_lock_no_more_often_than_those_who_have_waited(tmp_path, monkeypatch):
    path, naps = str(tmp_path / "lock"), []

    def nap(seconds):
        naps.append(seconds)
        if len(naps) == 100:
            waiting_writer.close()

    monkeypatch.setattr(locks, "time", SimpleNamespace(sleep=nap))
    with ExitStack() as waiting_writer:
        waiting_writer.enter_context(locks.held(f"{path}.turnstile", exclusive=True))
        with locks.held(path, exclusive=True):
            assert len(naps) == 100 and naps[0] == naps[-1]


@pytest.mark.unit
@pytest.mark.parametrize("wanted", ["timing", "quiet_gpu"])
def test_timing_waits_for_work_that_cannot_be_paused(tmp_path, monkeypatch, wanted):
    monkeypatch.setenv("COMPILE_GATE_LOCKS", str(tmp_path))
    stop = threading.Event()
    stop.set()  # so that any wait raises
    lock = lock_of("GPU-a", stop)
    with lock.working(), pytest.raises(Cancelled), getattr(lock, wanted)():
        pass


@pytest.mark.unit
@pytest.mark.parametrize(("disturbed", "reported"), [(2, []), (3, ["busy"])])
def test_rounds_in_one_process_are_disturbed_if_most_of_them_are(disturbed, reported):
    sample = of_rounds([Sample({"subject": [n]}, ["busy"] * (n < disturbed)) for n in range(5)])
    assert (sample.blocks["subject"], sample.disturbances) == ([0, 1, 2, 3, 4], reported)


def test_a_case_is_timed_while_another_is_in_a_compile_that_ends_only_afterwards(project):
    project.suite(
        """
        from pathlib import Path

        def backend_that_waits(graph, inputs):
            Path("compiling").touch()
            while not list(Path("baselines").rglob("quick.json")):
                time.sleep(0.05)
            return graph.forward

        @case(backend=backend_that_waits)
        def slow(ctx):
            return Workload(lambda x: x + 1, [(torch.ones(2),)])

        @case(backend="eager")
        def quick(ctx):
            while not Path("compiling").exists():
                time.sleep(0.05)
            return Workload(lambda x: x + 1, [(torch.ones(2),)])
        """
    )
    project.write("compile-gate.toml", 'timeout = "120s"\n[rules.latency]\nprocesses = 2\n')
    run = project.gate("refresh", *ONLY_TIME, "--jobs", "2")
    assert run.code == 0 and run.measured("quick")["timing"], run.output


@pytest.mark.parametrize(("cached", "processes"), [(True, 2), (False, 1)])
def test_a_graph_that_cannot_be_cached_is_compiled_once_for_a_baseline(project, cached, processes):
    project.suite(
        f"""
        @case
        def f(ctx):
            torch._inductor.config.fx_graph_cache = {cached}
            print(ctx.compiled, file=open("builds", "a"), flush=True)
            return Workload(lambda x: x + 1, [(torch.ones(2),)])
        """
    )
    project.write("compile-gate.toml", "[rules.latency]\nprocesses = 2\n")
    assert project.gate("refresh", *ONLY_TIME).code == 0
    assert (project.root / "builds").read_text().count("True") == processes


def test_the_aligned_build_is_left_out_while_it_would_say_the_same_and_not_once_it_has_differed(project):
    project.suite(
        """
        def noisy(x):
            is_off = os.environ.get("FAULT") == ("compiled" if torch.compiler.is_compiling() else "eager")
            return x + torch.randn_like(x) + 0.01 * is_off

        @case(backend="aot_eager")
        def f(ctx):
            return Workload(noisy, [(torch.ones(64),)])
        """
    )

    def check(fault=""):
        run = project.gate("check", "--only", "numerics,randomness", FAULT=fault)
        return "aligned build" in run.case("f")["build_seconds"], run.kinds("f", severity="warn")

    assert [check(), check()] == [(True, []), (False, [])]
    for fault in ("eager", "eager", "", "compiled"):
        assert check(fault) == (True, ["wrong_when_aligned"] if fault else [])


@pytest.fixture
def gate_here(project, monkeypatch):
    """Runs the gate in this process, so that a test can replace what it finds out about the machine."""
    monkeypatch.chdir(project.root)

    def run(**options):
        options = Options(checks=frozenset({"numerics", "latency"}), refreshing=True, **options)
        with TerminalProgress() as progress:
            return gate_run.run(find_project(project.root), options, progress)

    return run


def test_cases_are_spread_over_simulated_gpus_and_each_stays_on_its_own(project, gate_here, monkeypatch):
    inspect = device.inspect
    monkeypatch.setattr(
        device, "inspect", lambda launcher, _: dataclasses.replace(inspect(launcher, "cpu"), same_model=GPUS)
    )
    project.suite(
        """
        @case(backend="eager", params={"n": [1, 2]})
        def f(ctx, n):
            print(os.environ["CUDA_VISIBLE_DEVICES"], file=open(f"gpus-{n}", "a"), flush=True)
            return Workload(lambda x: x + n, [(torch.ones(2),)])
        """
    )
    project.write("compile-gate.toml", "[rules.latency]\nprocesses = 2\n")
    results = gate_here(device="all", jobs=2)
    assert not results.errors and len({case.runner for case in results.cases}) == 1
    seen = sorted((project.root / f"gpus-{n}").read_text().split() for n in (1, 2))
    assert seen == [[gpu] * 4 for gpu in GPUS]


def test_a_new_case_that_fills_the_host_is_started_again_one_build_at_a_time(project, gate_here, monkeypatch):
    builds = project.root / "builds"
    monkeypatch.setattr(free_memory, "host_bytes", lambda: 2**20 if builds.exists() else 2**36)
    project.suite(
        """
        @case(backend="eager")
        def f(ctx):
            is_first = not os.path.exists("builds")
            open("builds", "a").close()
            time.sleep(600 * is_first)
            return Workload(lambda x: x + 1, [(torch.ones(2),)])
        """
    )
    project.write("compile-gate.toml", 'timeout = "120s"\n[rules.latency]\nprocesses = 2\n')
    (case,) = gate_here(device="cpu").cases
    assert not case.errors and case.measurement.timing


def test_all_gpus_of_a_machine_without_one_is_an_error(project):
    project.suite("@case\ndef f(ctx):\n    return Workload(torch.sin, [(torch.ones(2),)])")
    project.device = "all"
    run = project.gate("check", *UNTIMED, CUDA_VISIBLE_DEVICES="")
    assert run.code == 3 and "is not available" in run.output


@pytest.mark.cuda
def test_a_baseline_of_one_gpu_holds_for_all_of_them(project):
    project.suite("@case\ndef f(ctx):\n    return Workload(torch.sin, [(torch.ones(2, device=ctx.device),)])")
    project.write("compile-gate.toml", "[rules.latency]\nprocesses = 2\n")
    project.device = "cuda"
    assert project.gate("refresh").code == 0
    project.device = "all"
    run = project.gate("check")
    assert run.code == 0 and run.measured("f")["timing"]["subject"]["device_us"], run.output
