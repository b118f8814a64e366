"""Each waiver softens a verdict within its bound, and the finding stands beyond it."""

import dataclasses

import pytest
from made import CPU, GPU, STEADY, failed, judge, measurement, scaled, timing
from support import REPOSITORY

from compile_gate.checks.shared import waivers
from compile_gate.schema.measurement import CompileCost, Coverage, Event, Flops, HostWork, Kernels, Memory
from compile_gate.text.quantities import show

pytestmark = pytest.mark.unit

MIB = 2**20
NEXT_TORCH = dataclasses.replace(GPU, torch="2.12.0")
ITEM = Event(kind="item", file="model.py", line=3, code="x.item()", per_call=1)


def cost(**fields):
    return CompileCost(**{"graphs": 1, "ops": 100, "guards": 200, "time_s": 10, "graph_hash": "g", **fields})


def more_kernels(factor, **fields):
    return measurement(kernels=Kernels(per_call=20 * factor, launches_per_call=20), **fields)


def less_memory(share):
    return Memory(peak_bytes=2**30, working_bytes=int(share * MIB))


def tuned(kernels=20, family="template", slowdown=1.0, autotuned=True, **fields):
    """A compile that chose `family` for all but the baseline's first kernel."""
    families = {"gemm": 20} if family == "gemm" else {"gemm": 20, family: kernels - 20}
    return measurement(
        compile_cost=cost(autotuned=autotuned),
        kernels=Kernels(per_call=kernels, families=families),
        timing=timing(scaled(slowdown)),
        **fields,
    )


def padded(kernels):
    return tuned(kernels, "triton_poi_fused_mm", autotuned=False), tuned(family="gemm", autotuned=False)


def disturbed(slowdown, eager=1.0):
    return measurement(timing=timing(scaled(slowdown), 2000 * eager, disturbances=("The CPU was busy.",))), None


def slower_cpu(slowdown, control):
    before = measurement(environment=CPU, timing=timing(control_us=((200, 200),) * 5))
    times = timing(scaled(slowdown), 2000 * slowdown, control_us=((200 * control,) * 2,) * 5)
    return measurement(environment=CPU, timing=times), before


def on_another_host(slowdown):
    times = timing(scaled(slowdown), 2000 * slowdown)
    return measurement(environment=dataclasses.replace(GPU, cpu="other"), timing=times), None


def noisy(slowdown):
    return measurement(timing=timing([300.0 * slowdown, 3000.0 * slowdown])), None


def fixed_break(ops, graph_runs=2, outside_ops=0):
    coverage = Coverage(graph_runs=graph_runs, outside_ops=outside_ops)
    before = measurement(graph_breaks=(ITEM,), coverage=coverage, compile_cost=cost(graphs=2))
    return measurement(compile_cost=cost(ops=ops)), before


def met_under_next_torch(rate):
    now = measurement(environment=NEXT_TORCH, graph_breaks=(dataclasses.replace(ITEM, per_call=rate),))
    return now, measurement(graph_breaks=(ITEM,))


def inside_next_torch(count):
    breaks = (dataclasses.replace(ITEM, internal=True, count=count),)
    return measurement(environment=NEXT_TORCH, graph_breaks=breaks), None


def host_calls(calls, spread=0, python=GPU.python):
    work = HostWork(per_call=calls, spread=spread)
    return measurement(host_work=work, environment=dataclasses.replace(GPU, python=python)), None


def script(peak_mib=1000, inside_ops=1000):
    return measurement(
        definition={"command": "train"},
        memory=Memory(peak_bytes=peak_mib * MIB, working_bytes=0),
        coverage=Coverage(graph_runs=10, outside_ops=None, inside_ops=inside_ops),
    )


# The check; this run and the baseline for a given amount; an amount that is waived, and one that is not.
BOUNDS = {
    "a little less memory": ("kernels", lambda n: (more_kernels(n, memory=less_memory(0.8)), None), 1.2, 1.5),
    "far less memory": ("kernels", lambda n: (more_kernels(n, memory=less_memory(0.01)), None), 2, 2.5),
    "a few less FLOPs": ("kernels", lambda n: (more_kernels(n, flops=Flops(per_call=8e8)), None), 1.2, 1.5),
    "no FLOPs": ("kernels", lambda n: (more_kernels(n, flops=Flops(per_call=0)), None), 3, 4),
    "a faster call": ("kernels", lambda n: (more_kernels(n, timing=timing(scaled(0.8))), None), 3, 4),
    "tuned kernels": ("kernels", lambda n: (tuned(n), tuned(family="gemm")), 60, 70),
    "padded kernels": ("kernels", padded, 80, 90),
    "tuned time": ("latency", lambda n: (tuned(21, slowdown=n), tuned(family="gemm")), 1.4, 1.6),
    "tuned memory": ("memory", lambda n: (tuned(memory=less_memory(n)), tuned()), 1.4, 1.6),
    "a disturbance that eager does not show": ("latency", disturbed, 3, 3.5),
    "a disturbance that slows eager too": ("latency", lambda n: disturbed(n, n), 8, 9),
    "a slower CPU": ("latency", lambda n: slower_cpu(n, n), 3, 6),
    "another host": ("latency", on_another_host, 8, 9),
    "noise": ("latency", noisy, 5, 10),
    "a fixed break": ("compile_cost", fixed_break, 400, 500),
    "a fixed break after which all ran eagerly": ("compile_cost", lambda n: fixed_break(n, outside_ops=900), 9000, 10_000),
    "a fixed break in each block": ("compile_cost", lambda n: fixed_break(n, graph_runs=64), 3200, 32_000),
    "a fixed break in a long loop": ("compile_cost", lambda n: fixed_break(n, graph_runs=1e6), 50_000, 60_000),
    "guards in another torch": ("compile_cost", lambda n: (measurement(environment=NEXT_TORCH, compile_cost=cost(guards=n)), None), 600, 700),
    "a break that another torch meets more often": ("graph_breaks", met_under_next_torch, 3, 4),
    "breaks inside another torch": ("graph_breaks", inside_next_torch, 5, 6),
    "another Python": ("host_work", lambda n: host_calls(n, python="3.13"), 1500, 2000),
    "unsteady host calls": ("host_work", lambda n: host_calls(n, spread=1e6), 1500, 2000),
    "a large script's memory": ("memory", lambda n: (script(n), script(1000)), 1250, 1300),
    "a script's memory": ("memory", lambda n: (script(n), script(100)), 200, 220),
    "a small script's memory": ("memory", lambda n: (script(n), script(1)), 60, 70),
    "a shorter script": ("fallback", lambda n: (script(inside_ops=n), script()), 100, 50),
}  # fmt: skip


@pytest.mark.parametrize("name", BOUNDS)
def test_within_its_bound_nothing_fails(name):
    _, sides, within, _ = BOUNDS[name]
    assert not failed(judge(*sides(within)))


@pytest.mark.parametrize("name", BOUNDS)
def test_beyond_its_bound_the_finding_stands(name):
    check, sides, _, beyond = BOUNDS[name]
    assert check in failed(judge(*sides(beyond)))


def test_a_gain_does_not_pay_while_a_slowdown_is_only_unproven():
    unproven = timing([1100.0, 1000.0, 1200.0, 1050.0, 1150.0])
    assert failed(judge(more_kernels(1.5, memory=less_memory(0.25), timing=unproven))) == {"kernels"}


@pytest.mark.parametrize(("eager", "expected"), [(4000.0, {"kernels"}), (2000.0, set())])
def test_a_call_that_is_faster_only_than_a_disturbed_baseline_pays_for_nothing(eager, expected):
    before = measurement(timing=timing(scaled(2), eager, disturbances=("The CPU was busy.",)))
    assert failed(judge(more_kernels(1.5), before)) == expected


@pytest.mark.parametrize(
    ("software", "expected"),
    [
        ({"torch": "2.12.0"}, {"latency", "speedup", "kernels"}),
        ({"triton": "3.7"}, {"latency", "speedup", "kernels"}),
        ({"packages": {"nvidia-cudnn-cu13": "10"}}, {"latency", "speedup", "kernels"}),
        ({"packages": {"nvidia-ml-py": "13"}}, set()),
    ],
)
def test_the_autotuner_does_not_excuse_an_upgrade_of_what_makes_the_kernels(software, expected):
    now = tuned(30, slowdown=1.4, environment=dataclasses.replace(GPU, **software))
    assert failed(judge(now, tuned(family="gemm"))) == expected


def test_a_second_process_is_asked_for_before_any_slowdown_fails():
    judgement = judge(measurement(timing=timing(scaled(100, STEADY[:1]))), final=False)
    assert not failed(judgement) and judgement.more.processes == 5


def test_each_waiver_is_documented_with_its_bound():
    page = (REPOSITORY / "docs/waivers.md").read_text()
    for waiver in (row for row in vars(waivers).values() if isinstance(row, waivers.Waiver)):
        bound = f"{waiver.bound:g}×" if waiver.unit == "x" else show(waiver.bound, waiver.unit)
        assert f"| {waiver.name} | {bound} |" in page
