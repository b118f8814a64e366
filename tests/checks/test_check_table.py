"""The registry of checks is whole, and no check passes without evidence."""

import ast
import dataclasses
import importlib
import re

import pytest
from made import CPU, case, comparison, failed, judge, measurement, rules, scaled, timing
from support import REPOSITORY

from compile_gate.checks.registry import CHECKS
from compile_gate.checks.shared.check import Group
from compile_gate.checks.shared.context import CheckContext
from compile_gate.config.checks import OWN_CHECKS
from compile_gate.config.project import parse_config
from compile_gate.schema.baselines import Baseline, facts_of
from compile_gate.schema.measurement import (
    About,
    Collectives,
    CompileCost,
    Coverage,
    CustomMetric,
    Event,
    GraphRuns,
    Kernels,
    Measurement,
    Missing,
    Profile,
)
from compile_gate.schema.results import RIGHT, verdict_of
from compile_gate.schema.values import Tally
from compile_gate.verdict import review, unused_rules
from compile_gate.verdict.accept import accepted
from compile_gate.verdict.equal_passes import without_other_work
from compile_gate.verdict.steps import judge_case

MEASURED = [name for name, check in CHECKS.items() if check.group is not Group.UPKEEP]
WHOLE = measurement(
    definition={"grad": "True", "ranks": "2", "process_group": "nccl"},
    values=comparison(draws=16),
    custom={"loss": CustomMetric(value=1)},
    collectives=Collectives(events=(Event(kind="all_reduce"),), size_bytes={"all_reduce": 64}),
)


def whole_for(check):
    """A measurement with all that a check needs. `variations` is the one that needs a case without ranks."""
    return measurement() if check == "variations" else WHOLE


def account(judgement, check):
    return next(each for each in judgement.statuses if each.check == check)


def verdict(judgement):
    return verdict_of(judgement.findings, judgement.errors)


@pytest.mark.parametrize("name", MEASURED)
def test_a_check_has_every_part(name):
    check = CHECKS[name]
    trees = [ast.parse(path.read_text()) for path in (REPOSITORY / "src/compile_gate/worker").rglob("*.py")]
    functions = [node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    planted = {each.name for each in functions if any("canary" in ast.unparse(d) for d in each.decorator_list)}
    assert check.canaries and {canary.name for canary in check.canaries} <= planted
    assert CHECKS[name].needed_fields and {each.field for each in check.figures} <= set(
        Measurement.__dataclass_fields__
    )
    for module, _, function in (each.source.partition(":") for each in check.figures if each.source):
        assert callable(getattr(importlib.import_module(f"compile_gate.worker.{module}"), function))
    assert set(check.explains) <= CHECKS.keys() - {name}
    assert (REPOSITORY / f"docs/checks/{name}.md").exists()


def test_each_check_has_a_rule_and_each_rule_a_check():
    assert list(CHECKS) == list(OWN_CHECKS)


def test_with_all_its_measurements_each_check_says_what_it_looked_at():
    judgement = judge(WHOLE, WHOLE)
    assert verdict(judgement) == "pass" and [each.check for each in judgement.statuses] == list(CHECKS)
    statuses = [account(judge(whole_for(check), whole_for(check)), check) for check in CHECKS]
    assert all(each.status == "judged" and each.looked_at > 0 and each.unit for each in statuses)


@pytest.mark.parametrize(
    ("check", "field"), [(name, field) for name in MEASURED for field in CHECKS[name].needed_fields]
)
@pytest.mark.parametrize("in_baseline", [True, False])
def test_without_its_measurement_a_check_is_no_clean_pass(check, field, in_baseline):
    now = dataclasses.replace(whole_for(check), **{field: None})
    judgement = judge_case(CheckContext(now, whole_for(check) if in_baseline else now, rules(), frozenset({check})))
    assert verdict(judgement) != "pass"
    assert account(judgement, check).status == "not_measured" and account(judgement, check).reason


@pytest.mark.parametrize(
    ("check", "fields"),
    [
        ("numerics", {"values": comparison(tallies={"numerics": Tally()})}),
        ("gradients", {"values": comparison(tallies={"gradients": Tally()})}),
        ("kernels", {"kernels": Kernels(per_call=0)}),
    ],
)
def test_a_check_that_looked_at_nothing_warns(check, fields):
    now = measurement(**fields)
    judgement = judge_case(CheckContext(now, now, rules(), frozenset({check})))
    assert (verdict(judgement), account(judgement, check).status) == ("warn", "not_measured")


def test_checks_that_do_not_apply_or_are_left_out_say_so_and_do_not_warn():
    now = measurement(environment=CPU, definition={"eager_only": "True"}, host_syncs=None, graph_breaks=None)
    text = 'memory = { severity = "off" }'
    judgement = judge_case(CheckContext(now, now, rules(text), frozenset(CHECKS) - {"memory", "flops"}))
    ended = {each.check: (each.status, each.left_out_by) for each in judgement.statuses}
    assert verdict(judgement) == "pass"
    assert (ended["memory"], ended["flops"]) == (("left_out", "rule"), ("left_out", "flag"))
    assert {ended[check][0] for check in ("graph_breaks", "host_syncs", "gradients", "custom")} == {"not_applicable"}


@pytest.mark.parametrize(("in_baseline", "expected"), [(True, "error"), (False, "warn")])
def test_a_probe_that_fails_is_an_error_only_if_stored_figures_are_lost(in_baseline, expected):
    now = measurement(flops=None, missing=(Missing(check="flops", reason="it raised", blind=True),))
    judgement = judge(now, measurement() if in_baseline else now)
    assert verdict(judgement) == expected
    assert [each.check for each in judgement.statuses if each.status == "not_measured"] == ["flops"]


@pytest.mark.parametrize(
    ("runs", "warns", "keeps_figures"),
    [
        pytest.param(GraphRuns(first=2, later=(2,)), False, True, id="the same"),
        pytest.param(GraphRuns(first=3, later=(2,), rebuilt=True), False, True, id="recompiled"),
        pytest.param(GraphRuns(first=3, later=(1, 2), random=True), False, True, id="a random path"),
        pytest.param(GraphRuns(first=3, later=(2,)), True, True, id="work that is done once"),
        pytest.param(GraphRuns(first=1, later=(0,)), True, False, id="a queue that is never refilled"),
        pytest.param(GraphRuns(first=1, later=(0,), random=True, rebuilt=True), True, False, id="a random queue"),
        pytest.param(GraphRuns(first=2, later=(1, 2)), True, False, id="now and then"),
    ],
)
def test_figures_count_only_if_their_passes_did_the_work_of_the_first(runs, warns, keeps_figures):
    now = without_other_work(measurement(graph_runs=runs), CHECKS)
    findings = judge(now).findings
    assert [(each.severity, "`reset=`" in each.fix) for each in findings] == [("warn", True)] * warns
    assert all(bool(section) == keeps_figures for section in (now.kernels, now.flops, now.timing, now.coverage))
    assert now.graph_breaks is not None


@pytest.mark.parametrize(("outside", "warns"), [(304, True), (100, False)])
def test_a_baseline_for_a_mostly_eager_case_warns_when_it_is_written(outside, warns):
    eager = Profile(wall_us=1, host_self_us=1, events=1, operators=358)
    now = measurement(coverage=Coverage(graph_runs=1, outside_ops=outside), eager_profile=eager)
    assert [finding.kind for finding in judge(now, now, refreshing=True).findings] == ["mostly_eager"] * warns
    assert not judge(now, now).findings


@pytest.mark.parametrize(("cold", "expected"), [(False, "warn"), (True, "pass")])
def test_max_time_warns_on_a_run_that_cannot_judge_it(cold, expected):
    now = measurement(compile_cost=CompileCost(graphs=1, ops=100, guards=200, time_s=10, cold=cold))
    assert verdict(judge(now, now, 'compile_cost = { max_time = "1min" }')) == expected


SCORE = {"score": CustomMetric(value=1, better="higher")}
STAGED = timing(stages={"encoder": scaled(0.5)})
EAGER_ONLY = {"definition": {"grad": "True", "eager_only": "True"}, "coverage": None, "graph_breaks": None}


@pytest.mark.parametrize(
    ("before", "now", "text", "check"),
    [
        pytest.param({"custom": SCORE}, {}, "custom = { metrics = { score = { min = 0.5 } } }", "custom", id="metric gone"),
        pytest.param({"custom": SCORE}, {"custom": {"score": CustomMetric(value=1)}}, "", "custom", id="direction"),
        pytest.param({"timing": STAGED}, {}, 'latency = { max_stage = { encoder = "1s" } }', "latency", id="stage gone"),
        pytest.param({}, EAGER_ONLY, "", "fallback", id="eager-only"),
    ],
)  # fmt: skip
def test_what_stops_being_gated_fails_until_it_is_refreshed(before, now, text, check):
    before, now = measurement(**before), measurement(**now)
    judgement = judge(now, before, text)
    assert failed(judgement) == {check} and not failed(judge(before, before, text))
    refreshed = accepted(case(now=now, findings=judgement.findings), facts_of(before))
    assert not judge(now, refreshed, text).findings


def test_a_metric_without_a_budget_that_vanishes_only_warns():
    assert verdict(judge(measurement(), measurement(custom=SCORE))) == "warn"


def test_the_review_lists_a_flipped_direction():
    old, new = (
        Baseline(id="s/f", runner="gpu", **vars(facts_of(measurement(custom=custom))))
        for custom in (SCORE, {"score": CustomMetric(value=1)})
    )
    assert [(each.old, each.new) for each in review.baselines(old, new)] == [("higher", "lower")]


def test_a_partial_refresh_writes_and_accepts_only_its_own_checks():
    old = facts_of(measurement())
    grown = CompileCost(graphs=1, ops=900, guards=200, time_s=10)
    now = measurement(compile_cost=grown, kernels=Kernels(per_call=3), timing=timing(scaled(2)))
    new = accepted(case(now=now), old, frozenset({"kernels", "speedup"}))
    assert new == dataclasses.replace(old, kernels=now.kernels)
    flipped = measurement(**EAGER_ONLY)
    assert failed(judge(flipped, accepted(case(now=flipped), old, frozenset({"numerics"})))) == {"fallback"}


@pytest.mark.parametrize(
    ("text", "other", "expected"),
    [
        ("[rules]\ncustom = { metrics = { acuracy = { min = 1 } } }", About(), "rules.custom.metrics.acuracy.*'accuracy'"),
        ('[rules]\nlatency = { max_stage = { encodr = "1s" } }', About(), "rules.latency.max_stage.encodr.*'encoder'"),
        ('[[overrides]]\ncases = "s/b"\ncustom = { metrics = { accuracy = { min = 1 } } }', About(), r"overrides\[0\]"),
        ("[rules]\ncustom = { metrics = { accuracy = { min = 1 } } }", About(), None),
        pytest.param("[rules]\ncustom = { metrics = { other = { min = 1 } } }", None, None, id="a case was not run"),
    ],
)  # fmt: skip
def test_a_rule_must_bind_a_metric_or_a_stage(text, other, expected):
    declared = {
        "s/a": unused_rules.Declared.of(About(metrics=("accuracy",), stages=("encoder",)), None),
        "s/b": unused_rules.Declared.of(other, None),
    }
    found = list(
        unused_rules.unbound_rules(parse_config(text.encode(), "compile-gate.toml"), "gpu", declared, set(CHECKS))
    )
    assert len(found) == bool(expected) and all(re.search(expected, message) for message in found)


def test_the_checks_that_results_call_right_are_those_of_the_table():
    assert {name for name, check in CHECKS.items() if check.group is Group.RIGHT} == RIGHT | {"variations"}
