"""Timing verdicts on given and on simulated samples. No clock is involved."""

import dataclasses
import math
import os
import random

import pytest
import simulation
from made import CPU, GPU, STEADY, case, failed, judge, kinds, measurement, rules, scaled, series, timing

from compile_gate.engine.timing.control import Control
from compile_gate.schema.measurement import CompileCost, Kernels, Profile
from compile_gate.verdict.accept import accepted

pytestmark = pytest.mark.unit


def status(judgement, name="latency"):
    return next(figure.status for figure in judgement.figures if figure.name == name)


def messages(judgement):
    return " ".join(" ".join((finding.message, *finding.details, finding.fix)) for finding in judgement.findings)


@pytest.mark.parametrize(
    ("factor", "expected"), [(1.0, "unchanged"), (1.04, "unchanged"), (1.1, "worse"), (0.8, "better")]
)
def test_tolerance(factor, expected):
    assert status(judge(measurement(timing=timing(scaled(factor))))) == expected


def test_a_slowdown_under_the_floor_passes():
    before, now = (measurement(timing=timing(scaled(factor))) for factor in (0.02, 0.024))
    assert not failed(judge(now, before))
    assert "latency" in failed(judge(now, before, 'latency = { floor = "1us" }'))


def test_one_process_never_convicts_and_more_are_asked_for():
    judgement = judge(measurement(timing=timing([3000.0])), final=False)
    assert not failed(judgement)
    assert judgement.more.processes == 5


def test_a_slowdown_must_hold_in_fresh_processes():
    assert not failed(judge(measurement(timing=timing([5000.0, *STEADY]))))


def test_an_unchanged_first_process_ends_the_sampling():
    assert judge(measurement(timing=timing([1010.0])), final=False).more is None


def test_inconclusive_warns_with_advice_unless_a_rule_says_otherwise():
    now = measurement(timing=timing([1100.0, 1000.0, 1200.0, 1050.0, 1150.0]))
    assert status(judge(now)) == "inconclusive"
    assert not failed(judge(now)) and "--base" in messages(judge(now))
    assert "latency" in failed(judge(now, text='latency = { inconclusive = "fail" }'))


def test_eager_tells_who_got_slower():
    assert "Only the compiled build" in messages(judge(measurement(timing=timing(scaled(1.5)))))
    assert "Eager got slower too" in messages(judge(measurement(timing=timing(scaled(1.5), eager=3000.0))))


def test_a_disturbed_machine_does_not_convict():
    slow = timing(scaled(1.5), disturbances=("Another process was using the GPU.",))
    assert not failed(judge(measurement(timing=slow)))
    assert "Another process" in messages(judge(measurement(timing=slow)))


def on_a_slower_cpu(compiled, eager, control, processes=5, cores_before=(200, 200), fastest=1.0):
    before = measurement(environment=CPU, timing=timing(control_us=(cores_before,) * 5))
    control_us = ((200 * fastest, 200 * control),) * processes
    slower = timing(scaled(compiled, STEADY[:processes]), eager=2000 * eager, control_us=control_us)
    return judge(measurement(environment=CPU, timing=slower), before, final=False)


@pytest.mark.parametrize(
    ("compiled", "eager", "control", "expected"),
    [
        pytest.param(1.8, 1.7, 1.9, "inconclusive", id="the machine"),
        pytest.param(1.8, 1.7, 1.0, "worse", id="the control is as before"),
        pytest.param(1.8, 1.0, 1.9, "worse", id="eager is as before"),
        pytest.param(3.0, 3.0, 1.9, "worse", id="more than the machine explains"),
        pytest.param(1.4, 1.4, 1.08, "worse", id="a control within the usual drift"),
    ],
)
def test_a_slower_control_excuses_only_as_much_and_only_if_eager_slowed_too(compiled, eager, control, expected):
    judgement = on_a_slower_cpu(compiled, eager, control)
    assert status(judgement) == expected and judgement.more is None
    assert ("The machine is slower than for the baseline" in messages(judgement)) == (expected == "inconclusive")


@pytest.mark.parametrize(
    "factors",
    [(1.9, 1.9, 1.58), (1.83, 1.55, 1.62), (1.81, 1.56, 1.38), (1.83, 1.42, 1.43), (1.61, 1.34, 1.51), (1.86, 1.66, 1.4)],
)  # fmt: skip
def test_a_host_that_slows_a_model_more_than_the_control_fails_nothing(factors):
    """Compiled, eager and the control, as unchanged code read on two shared Xeon cores."""
    compiled, eager, control = factors
    judgement = on_a_slower_cpu(*factors)
    assert not failed(judgement) and "The machine is slower than for the baseline" in messages(judgement)
    assert "latency" in failed(on_a_slower_cpu(1.5 * compiled, 1.5 * eager, control))


def test_a_core_that_was_as_slow_for_the_baseline_excuses_no_more_than_itself():
    uneven = {"control": 1.6, "cores_before": (200, 320)}
    assert "a fixed loop takes up to 60% longer" in messages(on_a_slower_cpu(1.6, 1.6, **uneven))
    assert "latency" in failed(on_a_slower_cpu(1.9, 1.9, **uneven))
    assert "by 60%, and the rest is within the noise" in messages(on_a_slower_cpu(1.9, 1.9, **uneven, fastest=1.6))


def test_on_a_slower_cpu_only_a_slowdown_that_could_fail_is_sampled_further():
    assert on_a_slower_cpu(1.8, 1.8, 1.6, processes=1).more is None
    assert on_a_slower_cpu(3.0, 3.0, 1.6, processes=1).more.processes == 5


def test_a_slower_cpu_raises_what_is_shown_as_detectable():
    figures = [figure for factor in (1, 1.5) for figure in on_a_slower_cpu(factor, factor, factor).figures]
    usual, shown = (figure.detectable for figure in figures if figure.name == "latency")
    assert 1 + shown == pytest.approx(1.5 * (1 + usual))
    assert "latency" in failed(on_a_slower_cpu(1 + shown, 1 + shown, 1.5))


def busy(device_us, threaded=False):
    return Profile(wall_us=2000, host_self_us=1000, events=10, device_us=device_us, threaded=threaded)


def on_a_host(factor=1.0, host=1.0, device_us=100, eager=None, threaded=False, **fields):
    """Both builds take `factor` times as long, and the control `host` times."""
    control_us = ((200 * host, 300 * host),) * 5 if host else ()
    times = timing(scaled(factor), 2000 * (eager or factor), {"a": scaled(factor / 2)}, control_us=control_us)
    return measurement(timing=times, profile=busy(device_us, threaded), **fields)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        pytest.param(on_a_host(1.15, 1.15), "unchanged", id="a slower host"),
        pytest.param(on_a_host(0.8, 0.8), "unchanged", id="a faster host"),
        pytest.param(on_a_host(1.15, 1.0), "worse", id="slower code"),
        pytest.param(on_a_host(1.32, 1.15), "worse", id="slower code on a slower host"),
        pytest.param(on_a_host(1.07, 0.93), "worse", id="slower code on a faster host"),
        pytest.param(on_a_host(1.0, 0.5), "unchanged", id="the control alone never accuses"),
        pytest.param(on_a_host(0.85, 0.8), "unchanged", id="the control gains more than the case"),
        pytest.param(on_a_host(1.0, 0.7, threaded=True), "unchanged", id="a backward gains nothing"),
        pytest.param(on_a_host(1.1, 1.6), "unchanged", id="the control loses more than the case"),
        pytest.param(on_a_host(1.15, 1.15, device_us=1140), "worse", id="a busy GPU does not wait for the host"),
        pytest.param(on_a_host(1.15, None), "inconclusive", id="no control"),
        pytest.param(on_a_host(1.1, None, eager=1.0), "worse", id="no control, and only compiled is slower"),
        pytest.param(on_a_host(1.8, None), "worse", id="no control, and far slower"),
        pytest.param(on_a_host(1.25, threaded=True), "inconclusive", id="a backward, which the control does not follow"),
        pytest.param(on_a_host(1.15, threaded=True, eager=1.0), "worse", id="a backward, and only compiled is slower"),
        pytest.param(on_a_host(1.8, threaded=True), "worse", id="a backward that is far slower"),
        pytest.param(on_a_host(1.15, 1.15, environment=dataclasses.replace(GPU, python="3.13")), "inconclusive", id="another Python runs the control"),
    ],
)  # fmt: skip
def test_a_gpu_that_waits_for_the_host_is_judged_at_the_hosts_speed(now, expected):
    judgement = judge(now, on_a_host())
    assert status(judgement) == status(judgement, "stage `a`") == expected
    assert bool(failed(judgement)) == (expected == "worse")


def test_a_finding_says_what_was_allowed_for_the_host():
    text = messages(judge(on_a_host(1.32, 1.1, eager=1.1), on_a_host()))
    assert "from 1.1 ms to 1.32 ms (+20%), allowing for a host that is 10% slower today." in text
    assert "Only the compiled build got slower" in text


def test_refresh_records_a_change_of_the_code_and_not_of_the_host():
    def kept(now, old):
        old = accepted(case(now=old), None)
        return accepted(case(now=now, before=old), old) == old

    assert kept(on_a_host(1.15, 1.15), on_a_host())
    assert not kept(on_a_host(0.85, 1.0), on_a_host())
    assert not kept(on_a_host(), on_a_host(host=None))


def tuned(factor=1.0, kernel="gemm", ops=100, autotuned=True):
    cost = CompileCost(graphs=1, ops=ops, guards=200, time_s=5.0, autotuned=autotuned)
    kernels = Kernels(per_call=20, families={kernel: 20})
    return on_a_host(factor, eager=1.0, device_us=1000 * factor, kernels=kernels, compile_cost=cost)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        pytest.param(tuned(1.22, "template"), "inconclusive", id="other kernels"),
        pytest.param(tuned(1.22), "worse", id="the same kernels"),
        pytest.param(tuned(1.22, "template", ops=101), "worse", id="another graph"),
        pytest.param(tuned(1.22, "template", autotuned=False), "worse", id="no autotuner"),
        pytest.param(tuned(2.0, "template"), "worse", id="more than it explains"),
    ],
)
def test_the_autotuners_other_choice_is_not_the_codes_slowdown(now, expected):
    judgement = judge(now, tuned())
    assert status(judgement) == status(judgement, "speedup") == expected
    assert ("the autotuner's choice" in messages(judgement)) == (expected == "inconclusive")
    assert "latency" in failed(judge(now, tuned(), 'latency = { max = "1.1ms" }'))


def padded(factor=1.0, copy="triton_poi_fused_mm_t_view", code="a", graph="g", others=19, torch=GPU.torch):
    cost = CompileCost(graphs=1, ops=100, guards=200, time_s=5.0, graph_hash=graph, code_hash=code)
    families = {"gemm": others} | ({copy: 1} if copy else {})
    return measurement(
        environment=dataclasses.replace(GPU, torch=torch),
        timing=timing(device_us=scaled(factor / 2)),
        kernels=Kernels(per_call=sum(families.values()), families=families),
        compile_cost=cost,
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        pytest.param({"copy": "triton_poi_fused_mm_view"}, "inconclusive", id="another product is padded"),
        pytest.param({"copy": None}, "inconclusive", id="none is padded"),
        pytest.param({}, "worse", id="the same padding"),
        pytest.param({"copy": None, "others": 21}, "worse", id="further kernels"),
        pytest.param({"copy": None, "graph": "h"}, "worse", id="another graph"),
        pytest.param({"copy": None, "graph": ""}, "worse", id="no hash"),
        pytest.param({"copy": None, "torch": "2.12.0"}, "worse", id="another torch"),
    ],
)
def test_a_compile_that_pads_other_products_is_not_the_codes_slowdown(changes, expected):
    """Two compiles of a GPT-2 training step on an H100 did, and lay 7% apart."""
    figures = judge(padded(1.1, code="b", **changes), padded()).figures
    assert [each.status for each in figures if each.name == "device time"] == [expected]


def test_refresh_keeps_autotuned_kernels_and_their_times_together():
    old = accepted(case(now=tuned()), None)
    same, slower = (accepted(case(now=tuned(f, "template"), before=old, reference=old), old) for f in (1.0, 1.22))
    assert same == old
    assert slower.kernels.families == {"template": 20} and slower.timing != old.timing


def test_the_control_leaves_its_thread_on_all_cores():
    cores, control = os.sched_getaffinity(0), Control()
    control.glance()
    fastest, slowest = control.conclude()
    assert 0 < fastest <= slowest and os.sched_getaffinity(0) == cores


def test_times_from_other_hardware_are_not_compared_and_the_field_is_named():
    judgement = judge(measurement(environment=dataclasses.replace(GPU, cpu="other"), timing=timing(scaled(1.5))))
    assert not failed(judgement)
    assert "cpu: host → other" in messages(judgement)


def paired(factor, ratio, **fields):
    ratios = tuple(ratio * time / 1000 for time in STEADY)
    return measurement(timing=timing(scaled(factor), base=series(scaled(factor / ratio)), base_ratios=ratios), **fields)


def test_a_suspicion_is_settled_by_a_pair():
    assert judge(measurement(timing=timing([1500.0])), pairing="base", final=False).more.paired
    innocent = judge(paired(1.5, 1.0), pairing="base")
    assert not failed(innocent) and "base_drifted" in kinds(innocent)
    assert "latency" in failed(judge(paired(1.5, 1.5), pairing="base"))


def test_a_pair_cannot_acquit_an_upgrade():
    upgraded = dataclasses.replace(GPU, packages={"transformers": "6"})
    assert not judge(
        measurement(environment=upgraded, timing=timing([1500.0])), pairing="base", final=False
    ).more.paired
    assert "latency" in failed(judge(measurement(environment=upgraded, timing=timing(scaled(1.5))), pairing="base"))


def test_a_slowdown_names_its_stage():
    before = measurement(timing=timing(stages={"prefix": scaled(0.1), "denoise": scaled(0.8)}))
    now = measurement(timing=timing(scaled(1.03), stages={"prefix": scaled(0.13), "denoise": scaled(0.8)}))
    (finding,) = judge(now, before).findings
    assert (finding.severity, finding.kind, finding.subject) == ("fail", "regressed", "stage `prefix`")


@pytest.mark.parametrize(
    ("strict", "lenient"),
    [
        ('latency = { max = "0.9ms" }', 'latency = { max = "1.1ms" }'),
        ('latency = { max_p95 = "1.05ms" }', 'latency = { max_p95 = "1.2ms" }'),
        ('latency = { max_stage = { a = "400us" } }', 'latency = { max_stage = { a = "600us" } }'),
        ("speedup = { min = 2.5 }", "speedup = { min = 1.5 }"),
    ],
)
def test_budgets_need_evidence_too(strict, lenient):
    now, once = (measurement(timing=timing(times, stages={"a": scaled(0.5, times)})) for times in (STEADY, STEADY[:1]))
    assert failed(judge(now, now, strict)) == {strict.split()[0]}
    assert not failed(judge(now, now, lenient))
    assert not failed(judge(once, now, strict))


@pytest.mark.parametrize(("processes", "speedup", "warns"), [(5, 0.92, True), (1, 0.92, False), (1, 0.6, True)])
def test_compiled_is_called_slower_than_eager_only_on_evidence(processes, speedup, warns):
    now = measurement(timing=timing([1000.0] * processes, eager=1000 * speedup))
    assert ("slower_than_eager" in kinds(judge(now, now))) == warns


def test_speedup_falls_with_compiled_and_not_when_eager_improves():
    assert "speedup" in failed(judge(measurement(timing=timing(scaled(1.5)))))
    assert not failed(judge(measurement(timing=timing(eager=1200.0))))


def test_slower_than_eager_warns_and_names_a_mode():
    now = measurement(timing=timing(eager=580.0))
    (finding,) = judge(now, now).findings
    assert finding.severity == "warn" and "0.58×" in finding.message and "reduce-overhead" in finding.fix


def simulate(rng, environment, spread, drift, slowdown, text="", pairs=False, host=None, control=True, threads=None):
    """The real planner on one of 20 cases. Each run lies off by `drift`, and each process by `spread`.

    With `host`, the GPU waits for a host whose speed lies off by that much, which eager and the control follow.
    With `threads`, both builds also wait for another thread, whose speed lies off by that much.
    """

    def run(count, factor):
        offset, speed = rng.gauss(0, drift), math.exp(rng.gauss(0, host)) if host else 1
        factor *= math.exp(rng.gauss(0, threads)) if threads else 1
        times = [1000 * factor * speed * math.exp(offset + rng.gauss(0, spread)) for _ in range(count)]
        loops = [(200 * speed * math.exp(rng.gauss(0, 0.01)),) * 2 if host and control else None for _ in times]
        return times, 2000 * factor * speed, loops

    times, eager, loops = run(5, 1)
    before = measurement(environment=environment, timing=timing(times, eager, control_us=tuple(filter(None, loops))))
    times, eager, loops = run(15, slowdown)
    processes = [simulation.Process(time, eager, time / 1000, loop) for time, loop in zip(times, loops, strict=True)]
    counted = measurement(environment=environment, profile=busy(100 if host else times[0], bool(threads)))
    return simulation.run_case(counted, processes, text or DEFAULTS, before, against=pairs)


DEFAULTS, TIGHT = rules(), rules('latency = { tolerance = "1%" }')


@pytest.mark.parametrize(
    "machine",
    [
        {"environment": GPU, "spread": 0.023, "drift": 0.008},
        {"environment": GPU, "spread": 0.023, "drift": 0.008, "text": TIGHT},
        {"environment": GPU, "spread": 0.015, "drift": 0.01, "host": 0.05},
        {"environment": GPU, "spread": 0.015, "drift": 0.01, "host": 0.05, "control": False},
        {"environment": GPU, "spread": 0.06, "drift": 0.02, "host": 0.03, "threads": 0.09},
        {"environment": CPU, "spread": 0.2, "drift": 0.07},
        {"environment": CPU, "spread": 0.1, "drift": 0.0, "pairs": True},
    ],
)
@pytest.mark.slow
def test_at_most_one_run_in_a_hundred_is_a_false_alarm(machine):
    rng = random.Random(0)
    runs = [any(failed(simulate(rng, slowdown=1, **machine)) for _ in range(20)) for _ in range(300)]
    assert sum(runs) <= 3


@pytest.mark.parametrize(
    "machine",
    [
        {"environment": GPU, "spread": 0.023, "drift": 0.008, "slowdown": 1.15},
        {"environment": GPU, "spread": 0.015, "drift": 0.01, "host": 0.03, "slowdown": 1.15},
        {"environment": GPU, "spread": 0.002, "drift": 0.001, "slowdown": 1.03, "text": TIGHT},
        {"environment": CPU, "spread": 0.024, "drift": 0.0, "slowdown": 1.15, "pairs": True},
    ],
)
def test_nineteen_slowdowns_in_twenty_are_caught(machine):
    rng = random.Random(0)
    assert sum("latency" in failed(simulate(rng, **machine)) for _ in range(300)) >= 285


@pytest.mark.parametrize("host", [None, 0.02])
def test_the_slowdown_shown_as_detectable_is_mostly_detected(host):
    rng, machine = random.Random(0), {"environment": GPU, "spread": 0.023, "drift": 0.008, "host": host}
    shown = sorted(simulate(rng, slowdown=1, **machine).figures[0].detectable for _ in range(101))[50]
    assert 0.05 < shown < 0.15
    assert sum("latency" in failed(simulate(rng, slowdown=1 + shown, **machine)) for _ in range(200)) >= 140
