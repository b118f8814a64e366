"""The counted checks, what `refresh` keeps, and the review of a change to the gate itself."""

import dataclasses

import pytest
from made import GPU, case, failed, judge, measurement, scaled, timing

from compile_gate.config.project import parse_config
from compile_gate.schema.baselines import Baseline, facts_of
from compile_gate.schema.measurement import (
    CompileCost,
    Coverage,
    CudaGraphs,
    CustomMetric,
    Event,
    Flops,
    Kernels,
    Memory,
    Missing,
)
from compile_gate.verdict import review
from compile_gate.verdict.accept import accepted

pytestmark = pytest.mark.unit

ITEM = Event(kind="item", file="model.py", line=3, code="x.item()", per_call=1)
BRANCH = Event(kind="branch", file="model.py", line=9, code="if x:", per_call=1)
GRAPHED = CudaGraphs(replays_per_call=1)


def cost(**fields):
    return CompileCost(**{"graphs": 1, "ops": 100, "guards": 200, "time_s": 10, **fields})


@pytest.mark.parametrize(
    ("check", "section", "before", "harmless", "faulty"),
    [
        ("graph_breaks", "graph_breaks", (ITEM,), (Event(kind="item", file="new.py", line=1, per_call=1),), (BRANCH,)),
        ("graph_breaks", "graph_breaks", (ITEM,), (), (ITEM, dataclasses.replace(ITEM, line=4))),
        ("recompiles", "recompiles", (Event(kind="shape"),), (Event(kind="shape"),), (Event(kind="shape", count=2),)),
        ("host_syncs", "host_syncs", (Event(kind="sync"),), (Event(kind="sync", code="y"),), (Event(kind="sync", count=2),)),
        ("cudagraphs", "cudagraphs", GRAPHED, CudaGraphs(replays_per_call=2), CudaGraphs(replays_per_call=0)),
        ("cudagraphs", "cudagraphs", GRAPHED, GRAPHED, CudaGraphs(replays_per_call=2, events=(Event(kind="partition"),))),
        ("fallback", "coverage", Coverage(graph_runs=2, outside_ops=5), Coverage(graph_runs=2, outside_ops=6), Coverage(graph_runs=1, outside_ops=6)),
        ("kernels", "kernels", Kernels(per_call=20), Kernels(per_call=22), Kernels(per_call=23)),
        ("kernels", "kernels", *(Kernels(per_call=20, launches_per_call=n) for n in (1, 1, 20))),
        ("memory", "memory", *(Memory(peak_bytes=2**33, working_bytes=n) for n in (2**20, 2**20 + 2**14, 2**21))),
        ("flops", "flops", Flops(per_call=1e9), Flops(per_call=1.04e9), Flops(per_call=1.1e9)),
        ("compile_cost", "compile_cost", cost(), cost(ops=120, time_s=500), cost(ops=130)),
        ("compile_cost", "compile_cost", cost(), cost(guards=290), cost(guards=400)),
        ("custom", "custom", *({"loss": CustomMetric(value=v)} for v in (-1.0, -2.0, -0.9))),
        ("custom", "custom", *({"score": CustomMetric(value=v, better="higher")} for v in (1.0, 2.0, 0.9))),
    ],
)  # fmt: skip
def test_a_fault_fails_and_a_harmless_change_passes(check, section, before, harmless, faulty):
    before, harmless, faulty = (measurement(**{section: each}) for each in (before, harmless, faulty))
    assert failed(judge(harmless, before)) == set()
    assert failed(judge(faulty, before)) == {check}
    assert failed(judge(faulty, before, f'{check} = {{ severity = "warn" }}')) == set()


@pytest.mark.parametrize(
    "rule",
    [
        "graph_breaks = { max = 0 }",
        "kernels = { max = 19 }",
        'memory = { max = "1GB" }',
        'flops = { max = "0.5 GFLOP" }',
        "compile_cost = { max = 99 }",
        "custom = { metrics = { hours = { max = 2 } } }",
        "custom = { min = 4 }",
    ],
)
def test_a_budget_fails_what_the_baseline_allows(rule):
    now = measurement(graph_breaks=(ITEM,), custom={"hours": CustomMetric(value=3)})
    assert not failed(judge(now, now))
    (finding,) = judge(now, now, rule).findings
    assert (finding.check, finding.severity, finding.acceptable) == (rule.split()[0], "fail", False)


PADDING = "triton_poi_fused_addmm_transpose_view"


@pytest.mark.parametrize(
    ("added", "now_cost", "autotuned", "severity"),
    [
        pytest.param({PADDING: 4}, {}, False, "warn", id="padding"),
        pytest.param({PADDING: 4}, {"ops": 104}, False, "fail", id="the graph grew"),
        pytest.param({PADDING: 1, "copy": 3}, {}, False, "fail", id="more than padding"),
        pytest.param({"triton_poi_fused_gamma": 4}, {}, False, "fail", id="no matrix product"),
        pytest.param({"copy": 4}, {}, True, "warn", id="max-autotune"),
        pytest.param({"copy": 4}, {"ops": 104}, True, "fail", id="max-autotune, and the graph grew"),
    ],
)
def test_kernels_that_inductor_chooses_by_timing_only_warn(added, now_cost, autotuned, severity):
    before = measurement(compile_cost=cost(autotuned=autotuned))
    now = measurement(
        compile_cost=cost(autotuned=autotuned, **now_cost),
        kernels=Kernels(per_call=24, launches_per_call=24, families={"gemm": 20, **added}),
        memory=Memory(peak_bytes=2**30, working_bytes=2**20 + 2**17),
    )
    found = {(finding.check, finding.severity) for finding in judge(now, before).findings}
    assert found == {("kernels", severity), ("memory", severity)}
    assert "kernels" in failed(judge(now, before, "kernels = { max = 23 }"))


def test_compile_time_warns_and_only_cold_against_cold():
    def warned(now, before):
        return [f.severity for f in judge(measurement(compile_cost=now), measurement(compile_cost=before)).findings]

    assert warned(cost(time_s=60, cold=True), cost(cold=True)) == ["warn"]
    assert warned(cost(time_s=60, cold=True), cost()) == warned(cost(time_s=60), cost(cold=True)) == []


def test_costs_stand_under_their_cause():
    now = measurement(graph_breaks=(ITEM,), kernels=Kernels(per_call=40), timing=timing(scaled(5)))
    causes = {finding.check: finding.caused_by for finding in judge(now).findings}
    assert causes == {"graph_breaks": None, **dict.fromkeys(("kernels", "latency", "speedup"), "graph_breaks")}


@pytest.mark.parametrize(("breaks", "advice"), [((ITEM,), "Move that operation"), ((BRANCH,), "`suppress_errors` off")])
def test_an_error_that_dynamo_made_a_break_is_not_blamed_on_suppress_errors(breaks, advice):
    now = measurement(graph_breaks=breaks, fallbacks=(dataclasses.replace(ITEM, kind="suppressed"),))
    (finding,) = (each for each in judge(now, now).findings if each.check == "fallback")
    assert advice in finding.fix


def test_a_partition_without_a_line_stands_under_one_that_has_it():
    unplaced, placed = Event(kind="partition", operation="cpu ops"), Event(kind="partition", file="model.py", line=3)
    now = measurement(cudagraphs=CudaGraphs(replays_per_call=2, events=(unplaced, placed)))
    findings = judge(now, measurement(cudagraphs=GRAPHED)).findings
    assert [(each.location, each.caused_by) for each in findings] == [(placed.location, None), (None, "cudagraphs")]


@pytest.mark.parametrize(("graph_runs", "cause"), [(1, "flops"), (0.5, None)])
def test_more_work_explains_more_operators_outside_graphs_unless_a_graph_was_lost(graph_runs, cause):
    now = measurement(flops=Flops(per_call=3e9), coverage=Coverage(graph_runs=graph_runs, outside_ops=9))
    assert {finding.check: finding.caused_by for finding in judge(now).findings} == {"flops": None, "fallback": cause}


def test_another_torch_is_stated_and_still_compared():
    now = measurement(
        environment=dataclasses.replace(GPU, torch="3.0"),
        graph_breaks=(BRANCH, dataclasses.replace(ITEM, kind="reworded")),
    )
    findings = judge(now, measurement(graph_breaks=(ITEM,))).findings
    assert [(f.check, f.severity) for f in findings] == [("graph_breaks", "fail"), ("baseline", "info")]
    assert findings[0].location.line == 9 and "torch: 2.11.0 → 3.0" in findings[1].message


def test_what_was_not_measured_or_recorded_is_never_a_silent_pass():
    assert judge(measurement(kernels=None, missing=(Missing(check="kernels", reason="x", blind=True),))).errors
    (finding,) = judge(measurement(), measurement(kernels=None)).findings
    assert (finding.check, finding.severity) == ("kernels", "warn")


def test_refresh_leaves_noise_and_moved_lines_alone():
    old = accepted(case(now=measurement(graph_breaks=(ITEM,))), None)
    moved = dataclasses.replace(ITEM, line=30, code="y.item()")
    now = measurement(graph_breaks=(moved,), timing=timing(scaled(1.003)), compile_cost=cost(time_s=1))
    assert accepted(case(now=now, before=old), old) == old


@pytest.mark.parametrize("now", [measurement(timing=timing(scaled(5), 10_000.0)), measurement(graph_breaks=(ITEM,))])
def test_what_refresh_accepts_then_passes(now):
    assert failed(judge(now))
    assert not judge(now, accepted(case(now=now), facts_of(measurement()))).findings


def test_refresh_keeps_what_it_did_not_measure():
    old = facts_of(measurement())
    new = accepted(case(now=measurement(timing=None, memory=None, kernels=Kernels(per_call=3))), old)
    assert (new.timing, new.memory, new.kernels.per_call) == (old.timing, old.memory, 3)


def baseline(**fields):
    return Baseline(id="s/f", runner="gpu", **vars(facts_of(measurement(**fields))))


def test_the_review_lists_looser_baselines_and_not_tighter_ones():
    looser = baseline(
        graph_breaks=(BRANCH,), timing=timing(scaled(2)), flops=None, kernels=Kernels(per_call=1, launches_per_call=1)
    )
    changes = {(each.what, each.old, each.new) for each in review.baselines(baseline(graph_breaks=(ITEM,)), looser)}
    assert changes == {
        ("known graph break", "none", "branch"),
        ("latency", "1 ms", "2 ms"),
        ("FLOPs", "1 GFLOP", "deleted"),
    }
    assert [each.new for each in review.baselines(baseline(), None)] == ["deleted"]


@pytest.mark.parametrize(
    ("tight", "loose", "change"),
    [
        ("", '[rules]\nlatency = { tolerance = "50%" }', ("rule latency.tolerance", "5%", "50%")),
        ('[rules]\nmemory = { max = "1GiB" }', "", ("rule memory.max", "1 GiB", "unset")),
        ("[rules]\nspeedup = { min = 2 }", "[rules]\nspeedup = { min = 1 }", ("rule speedup.min", "2", "1")),
        ("", '[[overrides]]\ncases = "s/*"\nstate = { severity = "off" }', ("rule state.severity", "fail", "off")),
        ("", "[rules]\nnumerics = { atol = 0.1 }", ("rule numerics.atol", "unset", "0.1")),
        ("", "[rules]\nnumerics = { allow_nonfinite = true }", ("rule numerics.allow_nonfinite", "unset", "true")),
        ("[rules]\nnumerics = { allow_nonfinite = false }", "", ("rule numerics.allow_nonfinite", "false", "unset")),
    ],
)
def test_the_review_lists_looser_rules_and_not_tighter_ones(tight, loose, change):
    tight, loose = (parse_config(text.encode(), "compile-gate.toml") for text in (tight, loose))
    assert [(each.what, each.old, each.new) for each in review.rules(tight, loose, {"gpu": ["s/f"]})] == [change]
    assert not list(review.rules(loose, tight, {"gpu": ["s/f"]}))


def by_dtype(**flops):
    return measurement(flops=Flops(per_call=sum(flops.values()), by_dtype=flops))


@pytest.mark.parametrize(
    ("now", "fails"),
    [
        ({"float32": 1e10}, True),
        ({"bfloat16": 0.99e10, "float32": 0.01e10}, True),
        ({"bfloat16": 0.5e10, "float32": 1e7}, False),
        ({"bfloat16": 1e10, "float32": 1e7}, False),
        ({"float16": 1e10}, False),
        ({"float8_e4m3fn": 1e10}, False),
    ],
)
def test_only_work_that_moves_to_a_wider_dtype_fails(now, fails):
    assert failed(judge(by_dtype(**now), by_dtype(bfloat16=1e10))) == ({"flops"} if fails else set())


def test_a_baseline_without_dtypes_passes_and_a_refresh_adds_them():
    now, old = by_dtype(float32=1e9), measurement()
    assert not judge(now, old).findings
    assert accepted(case(now=now), facts_of(old)).flops.by_dtype == {"float32": 1e9}


def test_more_kernels_are_put_down_to_a_custom_op_only_if_one_was_added():
    def fix(name):
        (finding,) = judge(measurement(kernels=Kernels(per_call=30, families={"gemm": 20, name: 10}))).findings
        return finding.fix

    assert "custom op `mylib::norm`" in fix("mylib::norm")
    assert fix("aten::mm") == fix("triton_poi_fused_add") == ""


@pytest.mark.parametrize(
    ("before", "now", "warns"),
    [
        ((), ("a",), True),
        (("a",), ("a", "b"), True),
        (("a",), ("b",), False),
        (("a",), (), False),
        (None, ("a",), False),
    ],
)
def test_a_graph_that_can_no_longer_be_cached_warns(before, now, warns):
    findings = judge(*(measurement(compile_cost=cost(uncached=each)) for each in (now, before))).findings
    assert [(each.severity, each.details) for each in findings] == [
        ("warn", (f"torch says: `{now[-1:] and now[-1]}`",))
    ] * warns
