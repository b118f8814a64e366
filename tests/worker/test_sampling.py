"""Taking one sample, against given clocks and a stand-in for NVML."""

import itertools
import random
from types import SimpleNamespace

import pynvml
import pytest

from compile_gate.engine.cache import share_tuning
from compile_gate.engine.timing import interference, samples, sampling
from compile_gate.schema.protocol import Block, DeviceTime
from compile_gate.schema.protocol import Machine as Device


class Machine:
    """A clock, and workers whose speed follows it."""

    def __init__(self):
        self.now, self.order = 0.0, []

    def worker(self, name, time_us):
        def block(seconds):
            self.now += seconds
            self.order.append(name)
            call_us = time_us(self.now)
            return Block(calls_us=((call_us,) * 3,), wall_us=call_us)

        return block


def test_alternating_blocks_cancel_a_machine_that_slows_down():
    machine = Machine()
    timers = {
        "subject": machine.worker("A", lambda t: 115 * (1 + t)),
        "base": machine.worker("B", lambda t: 100 * (1 + t)),
    }
    sample = sampling.alternate(timers, 0.01, 2.0, clock=lambda: machine.now)
    assert "ABBAABBA" in "".join(machine.order)
    assert sample.base_ratio() == pytest.approx(1.15, rel=0.01)


def test_warm_up_lasts_until_the_time_is_steady():
    machine = Machine()
    timers = {"subject": machine.worker("A", lambda t: max(100, 1000 - 5000 * t))}
    summary = samples.summarize([sampling.alternate(timers, 0.01, 2.0, clock=lambda: machine.now)])
    assert summary.subject.percentile(100) == 100
    assert machine.now < 0.5  # and it stopped as soon as the answer was clear


def test_noise_is_sampled_only_until_the_time_is_spent():
    machine, rng = Machine(), random.Random(0)
    sampling.alternate(
        {"subject": machine.worker("A", lambda t: rng.uniform(50, 500))}, 0.001, 1.0, clock=lambda: machine.now
    )
    assert 1.0 <= machine.now < 1.6


def test_a_rare_slow_call_counts():
    block = Block(calls_us=((900.0, 900.0), *[(10.0, 10.0)] * 9), wall_us=99)
    summary = samples.summarize([samples.Sample({"subject": [block]})]).subject
    assert (summary.typical_us, summary.percentile(50)) == ((99.0,), 10.0)


class Card(Machine):
    """A GPU that reaches its power cap, and slows by a tenth, once it has run for 0.1 s."""

    cuda = True

    def __init__(self, has_a_cap, reported_at=0.1):
        super().__init__()
        self.has_a_cap, self.reported_at = has_a_cap, reported_at

    def timers(self, name, call_us):
        def on_device(rest):
            self.order.append(f"kernels of {name}" + " at rest" * rest)
            return DeviceTime(total_us=call_us / 2, kernels_us={"gemm": call_us / 2})

        return sampling.Timers(self.worker(name, lambda now: call_us * (1.1 if self.at_power_cap() else 1)), on_device)

    def at_power_cap(self):
        return self.has_a_cap and self.now > 0.1

    def saw_power_cap(self):
        return self.has_a_cap and self.now > self.reported_at

    def glance(self):
        pass

    on_the_cpu = on_the_device = staticmethod(list)


@pytest.mark.parametrize(("heavy", "reported_at"), [(False, 0.1), (True, 0.1), (True, 0.3)])
def test_only_a_case_that_reaches_the_power_cap_is_timed_at_length_and_kernels_come_last(heavy, reported_at):
    card = Card(heavy, reported_at)
    timers = {"eager": card.timers("E", 8000), "subject": card.timers("A", 5000), "base": card.timers("B", 5000)}
    timing = samples.summarize([sampling.take_sample(timers, 0.05, card)])
    assert timing.sustained == heavy == (card.now > 1.5)
    assert timing.subject.typical_us == (5500 if heavy else 5000,) and timing.base_ratios == (1,)
    assert card.order[-2:] == [f"kernels of {name}" + " at rest" * heavy for name in "AB"]
    assert (timing.subject.device_us, timing.base.device_us, timing.eager.device_us) == ((2500,), (2500,), ())


@pytest.mark.parametrize(
    ("cuda", "series", "brief"),
    [(False, ["subject"], True), (False, ["subject", "base"], False), (True, ["subject"], False)],
)
def test_a_cpu_that_is_timed_alone_is_not_timed_more_finely_than_its_drift_can_use(cuda, series, brief):
    card, times = Card(has_a_cap=False), itertools.cycle([100, 104, 100, 96])
    card.cuda = cuda
    speeds = {"subject": lambda now: next(times), "base": lambda now: 100}
    timers = {name: sampling.Timers(card.worker(name, speeds[name]), lambda rest: DeviceTime()) for name in series}
    assert (len(sampling.take_sample(timers, 0.05, card).blocks["subject"]) == 8) == brief


MIB = 2**20
OURS, THEIRS = (7, 900 * MIB), (8, 600 * MIB)


@pytest.mark.parametrize(
    ("listed", "used", "utilization", "seen"),
    [
        pytest.param([OURS], 910, 99, False, id="the gate's own work"),
        pytest.param([OURS, THEIRS], 1510, 99, True, id="a busy tenant"),
        pytest.param([OURS, THEIRS], 1510, 0, False, id="an idle tenant"),
        pytest.param([OURS], 1510, 99, True, id="a tenant outside the container"),
        pytest.param([], 1510, 99, True, id="no process is listed"),
        pytest.param([], 910, 0, False, id="no process is listed, and the gate is alone"),
        pytest.param([OURS], 1510, None, True, id="MIG, and a tenant outside the container"),
        pytest.param([OURS, THEIRS], 1510, None, True, id="MIG, and a tenant"),
        pytest.param([(12345, 900 * MIB)], 910, None, False, id="MIG, and the host's number for the gate's process"),
    ],
)
def test_another_tenant_is_seen_by_its_memory_and_its_load(monkeypatch, listed, used, utilization, seen):
    mig = utilization is None

    def answer(value, given=True):
        if not given:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return value

    queries = {
        "HandleByUUID": lambda uuid: answer("instance" if mig else "card", uuid == ("MIG-1" if mig else "GPU-1")),
        "DeviceHandleFromMigDeviceHandle": lambda handle: answer("card", mig),
        "CurrentClocksEventReasons": lambda handle: answer(0x24, handle == "card"),
        "ComputeRunningProcesses": lambda _: [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in listed],
        "MemoryInfo": lambda handle, version: SimpleNamespace(used=used * MIB),
        "UtilizationRates": lambda handle: answer(SimpleNamespace(gpu=utilization), not mig),
    }
    for name, query in queries.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", query)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr("compile_gate.engine.workers.gpu._NVML_PERIOD_S", 0)
    watch = interference.Interference(Device(device="cuda:0", uuid="GPU-1"), [7])
    watch.glance()
    tenant = ["Another process was using the GPU."] * seen
    assert watch.saw_power_cap() and watch.on_the_device() == [*tenant, "The GPU was throttled by its temperature."]


@pytest.mark.parametrize(("troubled", "disturbances"), [("GPU-0", 2), ("GPU-1", 2), ("GPU-2", 0)])
def test_the_gpu_of_each_rank_is_watched_and_no_other(monkeypatch, troubled, disturbances):
    def gpu(uuid):
        is_troubled = uuid == troubled
        return SimpleNamespace(clock_events=lambda: 0x20 * is_troubled, has_busy_tenant=lambda pids: is_troubled)

    monkeypatch.setattr(interference, "Gpu", gpu)
    machine = Device(device="cuda:0", uuid="GPU-0", gpus=("GPU-0", "GPU-1", "GPU-2"))
    watch = interference.Interference(machine, [], gpus=2)
    watch.glance()
    assert len(watch.on_the_device()) == disturbances


def test_a_power_cap_that_was_reported_for_a_moment_is_remembered(monkeypatch):
    reasons = iter([0, 0x04, 0])
    monkeypatch.setattr(interference, "Gpu", lambda uuid: SimpleNamespace(clock_events=lambda: next(reasons)))
    watch = interference.Interference(Device(device="cuda:0", uuid="GPU-1"), [])
    assert not watch.saw_power_cap()
    watch.glance()
    assert watch.saw_power_cap()


def test_a_cold_base_gets_the_changes_tuning_and_none_of_its_code(tmp_path):
    tuning = {"ab/kernel.best_config", "cache/0123"}
    for name in (*tuning, "ab/kernel.py", "fxgraph/ab/key/graph", "triton/0/kernel.cubin"):
        (tmp_path / "change" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "change" / name).write_text(name)
    share_tuning(tmp_path / "change", tmp_path / "base")
    assert {path.read_text() for path in (tmp_path / "base").rglob("*") if path.is_file()} == tuning
