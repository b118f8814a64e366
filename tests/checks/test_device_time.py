"""Device time: what it convicts of and on which machines, and on a GPU that it is measured without the host."""

import dataclasses

import pytest
from made import GPU, case, failed, judge, kinds, measurement, scaled, series, timing
from support import Project

from compile_gate.report import figures, view
from compile_gate.schema.measurement import CompileCost, HostWork, Kernels
from compile_gate.torch_compat.profiler import Launched, Span
from compile_gate.verdict.accept import accepted
from compile_gate.worker.probes import device_time

OTHER_HOST = dataclasses.replace(GPU, cpu="other")
NEXT_TORCH = dataclasses.replace(GPU, torch="2.12.0")


def step(wall=1.0, device=1.0, host=GPU, graph="a", calls=500, **fields):
    """A launch-bound step, which keeps the GPU busy for a third of its time."""
    cost = CompileCost(graphs=1, ops=100, guards=200, time_s=10, graph_hash=graph, code_hash=graph)
    times = timing(scaled(wall), 2000 * wall, device_us=scaled(device / 3) if device else (), **fields)
    return measurement(timing=times, environment=host, compile_cost=cost, host_work=HostWork(per_call=calls))


def figure(judgement, name):
    return next(each for each in judgement.figures if each.name == name)


def severities(judgement):
    return {finding.severity for finding in judgement.findings} - {"info"}


@pytest.mark.parametrize(("host", "wall"), [(GPU, 1.0), (OTHER_HOST, 0.6), (OTHER_HOST, 2.0)])
def test_it_convicts_on_any_host_with_the_same_gpu(host, wall):
    assert not severities(judge(step(wall, 1.03, host), step()))
    slower = judge(step(wall, 1.1, host), step())
    (finding,) = (each for each in slower.findings if each.severity == "fail")
    assert finding.message == "Device time went from 333 µs to 367 µs (+10%)."
    assert finding.details == ("`gemm`: 333 µs → 367 µs",) and figure(slower, "device time").basis == "stored"


def step_of_kernels(times, launches, per_call, unlisted=(), code=None, **fields):
    """A step whose kernels take these times. The `unlisted` ones count towards its device time alone."""
    facts = step(device=3 * sum(times.values()) / 1000, **fields)
    heaviest = {name: us for name, us in times.items() if name not in unlisted}
    subject = dataclasses.replace(facts.timing.subject, kernels_us=heaviest)
    return dataclasses.replace(
        facts,
        timing=dataclasses.replace(facts.timing, subject=subject),
        kernels=Kernels(per_call=per_call, families=launches),
        compile_cost=dataclasses.replace(facts.compile_cost, code_hash=code or facts.compile_cost.code_hash),
    )


def with_kernels(gemm_us, relu_us, relus=33, listed=True, **fields):
    """A step whose device time is that of a library's kernel, and of two that Inductor generated."""
    times = {"gemm": gemm_us, "triton_poi_fused_relu": relu_us, "triton_red_fused_sum": 100}
    launches = {"gemm": 34, "triton_poi_fused_relu": relus, "triton_red_fused_sum": 1}
    return step_of_kernels(times, launches, 68, [] if listed else ["triton_poi_fused_relu"], **fields)


@pytest.mark.parametrize(
    ("now", "listed", "expected"),
    [
        pytest.param(with_kernels(810, 200), True, "inconclusive", id="the same generated kernel takes longer"),
        pytest.param(with_kernels(810, 200), False, "inconclusive", id="it was too light to be listed before"),
        pytest.param(with_kernels(900, 90), True, "worse", id="a library's kernel takes longer"),
        pytest.param(with_kernels(880, 130), True, "worse", id="both take longer"),
        pytest.param(with_kernels(810, 200, relus=66), True, "worse", id="it is launched more often"),
        pytest.param(with_kernels(810, 200, graph="b"), True, "worse", id="another graph"),
        pytest.param(with_kernels(810, 200, host=NEXT_TORCH), True, "worse", id="another torch"),
        pytest.param(with_kernels(810, 700), True, "worse", id="more than tuning has ever explained"),
    ],
)
def test_block_sizes_that_a_cold_compile_tuned_otherwise_do_not_convict(now, listed, expected):
    judgement = judge(now, with_kernels(810, 90, listed=listed))
    assert figure(judgement, "device time").status == expected
    assert ("latency" in failed(judgement)) == (expected == "worse")


def padded_otherwise(slower, by_us):
    """A training step on an H100, and the same step from a cold compile that padded a product."""
    times = {"sm80_xmma_gemm_f32f32_f32f32_f32_nt_n": 102, "multi_tensor_apply_kernel": 62.7, "Kernel2": 85.7}
    times["fmha_cutlassF_f32_aligned"] = 7.65
    launches = dict.fromkeys(("spin_kernel", *times), 1)
    slowed = times | {slower: times.get(slower, 0) + by_us}
    now = step_of_kernels(slowed, launches | {"triton_poi_fused_mm_t": 1}, 66, code="padded")
    return now, step_of_kernels(times, launches, 65, code="plain")


@pytest.mark.parametrize(
    ("slower", "expected"),
    [
        ("spin_kernel", "worse"),
        ("multi_tensor_apply_kernel", "worse"),
        ("sm80_xmma_gemm_f32f32_f32f32_f32_nt_n", "inconclusive"),
        ("Kernel2", "inconclusive"),
        ("triton_poi_fused_mm_t", "inconclusive"),
    ],
)
def test_other_padding_explains_only_the_kernels_that_it_can_change(slower, expected):
    assert figure(judge(*padded_otherwise(slower, 26)), "device time").status == expected
    assert figure(judge(*padded_otherwise(slower, 5)), "device time").status == "unchanged"


def with_less_time(slower, by_us, **fields):
    """`padded_otherwise` in reverse: the baseline is the slower step, which padded a product."""
    before, now = padded_otherwise(slower, by_us)
    return dataclasses.replace(now, **fields), before


@pytest.mark.parametrize(
    ("now", "before", "expected"),
    [
        pytest.param(*with_less_time("Kernel2", 26), "unchanged", id="other padding"),
        pytest.param(with_kernels(810, 90), with_kernels(810, 200), "unchanged", id="other block sizes"),
        pytest.param(*with_less_time("multi_tensor_apply_kernel", 26), "improved", id="a kernel that nothing tunes"),
        pytest.param(*with_less_time("Kernel2", 200), "improved", id="more than tuning has ever explained"),
        pytest.param(*with_less_time("Kernel2", 26, host_work=HostWork(per_call=480)), "improved", id="fewer calls"),
        pytest.param(*with_less_time("Kernel2", 26, definition={"mode": "other"}), "improved", id="another mode"),
        pytest.param(with_kernels(810, 90, graph="b"), with_kernels(810, 200), "improved", id="another graph"),
    ],
)
def test_luckier_tuning_than_the_baselines_is_no_improvement(now, before, expected):
    assert view.standing(case(now=now, before=before)) == expected


@pytest.mark.parametrize(("graph", "expected"), [("a", "unchanged"), ("b", "better")])
def test_fewer_kernels_by_the_autotuners_choice_are_no_improvement(graph, expected):
    def tuned(kernels, graph):
        facts = step_of_kernels({"gemm": 300}, {"gemm": kernels}, kernels, graph=graph)
        return dataclasses.replace(facts, compile_cost=dataclasses.replace(facts.compile_cost, autotuned=True))

    assert figure(judge(tuned(50, graph), tuned(60, "a")), "kernels").status == expected


def test_a_kernel_that_is_no_longer_among_the_heaviest_is_not_shown_as_gone():
    (finding,) = judge(with_kernels(900, 90, listed=False), with_kernels(720, 90)).findings
    assert finding.details == ("`gemm`: 720 µs → 900 µs",)


def test_another_gpu_is_not_compared():
    judgement = judge(step(device=2, host=dataclasses.replace(GPU, device="small GPU")), step())
    assert severities(judgement) == {"warn"} and figure(judgement, "device time").baseline is None


def test_a_baseline_without_it_is_still_judged_and_a_refresh_records_it():
    old = step(device=None)
    assert not severities(judge(step(), old)) and kinds(judge(step(), old)) == {"baseline_outdated"}
    assert "latency" in failed(judge(step(wall=5), old))
    stored = accepted(case(now=old), None)
    assert accepted(case(now=step(), before=stored), stored).timing.subject.device_us


@pytest.mark.parametrize(("device", "kept"), [(1.002, True), (1.04, False)])
def test_a_refresh_keeps_it_within_its_noise(device, kept):
    stored = accepted(case(now=step()), None)
    assert (accepted(case(now=step(device=device), before=stored), stored) == stored) == kept


def test_only_a_disturbance_of_the_gpu_casts_doubt_on_it():
    assert failed(judge(step(device=1.2, disturbances=("busy",)), step())) == {"latency"}
    assert severities(judge(step(device=1.2, disturbances=("hot",), device_disturbed=True), step())) == {"warn"}


def test_a_call_that_got_faster_pays_for_it():
    faster = dataclasses.replace(step(), timing=timing(scaled(0.5), device_us=scaled(0.4)))
    (finding,) = judge(faster, step()).findings
    assert finding.severity == "warn" and "latency fell from 1 ms to 500 µs" in finding.details[0]


def test_where_it_cannot_be_had_that_is_said():
    (finding,) = judge(step(device=None, device_problem="the profiler is taken"), step()).findings
    assert (finding.kind, finding.severity) == ("not_measured", "warn") and "the profiler is taken" in finding.message


@pytest.mark.parametrize(
    ("now", "paired"),
    [
        pytest.param(step(1.8, host=OTHER_HOST), False, id="the same code and host work"),
        pytest.param(step(host=OTHER_HOST, graph="b"), True, id="another graph"),
        pytest.param(step(host=OTHER_HOST, calls=900), True, id="more host work"),
        pytest.param(step(device=1.1, host=OTHER_HOST), True, id="more device time"),
        pytest.param(step(5, host=OTHER_HOST), True, id="more wall time than a host explains"),
    ],
)
def test_on_another_host_a_pair_is_made_only_where_it_is_needed(now, paired):
    more = judge(now, step(), pairing="base", final=False).more
    assert bool(more and more.paired) == paired


def test_a_pair_cannot_acquit_an_upgrade_on_another_host():
    now = step(device=1.2, host=dataclasses.replace(OTHER_HOST, torch="2.12.0"))
    judgement = judge(now, step(), pairing="base", final=False)
    assert not (judgement.more and judgement.more.paired) and failed(judgement) == {"latency"}


@pytest.mark.parametrize(("wall", "expected"), [(3, set()), (5, {"fail"})])
def test_without_a_base_wall_time_on_another_host_fails_only_beyond_the_drift(wall, expected):
    """A training step has taken three times as long on one host of an H100 as on another."""
    assert severities(judge(step(wall, host=OTHER_HOST), step())) == expected


@pytest.mark.parametrize(("base", "expected"), [(1.0, {"fail"}), (1.2, {"warn"})])
def test_a_pair_tells_the_change_from_drift_on_the_base(base, expected):
    now = step(device=1.2, base=series(scaled(1), scaled(base / 3)), base_ratios=(1.0,) * 5)
    judgement = judge(now, step(), pairing="base")
    assert severities(judgement) == expected and figure(judgement, "device time").basis == "paired"


@pytest.mark.parametrize(("factor", "fails"), [(1.003, False), (1.02, True)])
def test_a_tight_tolerance_tells_a_small_slowdown_from_another_gpu_of_the_same_model(factor, fails):
    def busy(factor):
        times = scaled(factor, [1000, 1001, 999, 1000, 1000])
        return measurement(timing=timing(times, device_us=times))

    assert bool(failed(judge(busy(factor), busy(1), 'latency = { tolerance = "1%" }'))) == fails


def test_the_summary_shows_it_where_wall_time_was_not_compared():
    row = figures.time_row(case(now=step(2, 1.02, OTHER_HOST), before=step()))
    assert row.now == "2 ms" and row.change.startswith("device time +2")


def launched(*kernels_us, lost=0):
    spans = [Span("triton_poi_add_0", 0, 1000 * us) for us in kernels_us]
    return Launched(["cuLaunchKernel"] * (len(spans) + lost), [*spans, Span("Memcpy HtoD (Pageable)", 0, 10**6)])


def test_each_call_counts_with_its_median_and_without_copies_from_the_host():
    passes = [launched(90), launched(4, 6), launched(900), launched(5, 5), launched(90), launched(1, lost=9)]
    found = device_time.summarize(passes, calls=2)
    assert (found.total_us, found.kernels_us) == (50, {"triton_poi_add": 50})
    assert "fewer kernels than launches" in device_time.summarize([launched(1, lost=9)], calls=1).problem


SUITE = """
import os, time
MORE, PAUSE = float(os.environ.get("MORE", 1)), float(os.environ.get("PAUSE", 0))

@case(eager_only=True, params={"kind": ["sync", "overflow", "stream", "backward"]})
def f(ctx, kind):
    side = torch.cuda.Stream()

    def spin(*_):
        torch.cuda._sleep(int(MORE * 4e6))

    def call(x):
        if kind == "sync":
            x.sum().item()
        time.sleep(PAUSE)
        for _ in range(3000 if kind == "overflow" else 1):
            x = x + 1
        if kind == "backward":
            x.register_hook(spin)
        else:
            with torch.cuda.stream(side if kind == "stream" else torch.cuda.current_stream()):
                spin()
        return x

    grad = kind == "backward"
    return Workload(call, [(torch.ones(8, device=ctx.device, requires_grad=grad),)], grad=grad)
"""


@pytest.mark.cuda
def test_it_is_measured_through_syncs_full_queues_streams_and_threads(tmp_path):
    project = Project(tmp_path / "project", "cuda")
    project.write("compile-gate.toml", "[rules]\nlatency = { processes = 2 }")
    project.suite(SUITE)
    runs = [project.gate("refresh", "--only", "latency", **env) for env in ({}, {"PAUSE": "0.02"}, {"MORE": "10"})]
    for kind in ("sync", "overflow", "stream", "backward"):
        plain, paused, more = (run.measured(f"f[kind={kind}]")["timing"]["subject"]["device_us"][0] for run in runs)
        assert paused == pytest.approx(plain, rel=0.25) and more > 2 * plain, kind
