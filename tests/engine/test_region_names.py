"""Regions keep their names, are selected with their command, and are judged only against what is alike."""

import dataclasses

import pytest
from made import case, failed, judge, measurement

from compile_gate.config.project import parse_config
from compile_gate.engine.commands.region_names import named
from compile_gate.engine.regions import selection
from compile_gate.schema.cases import pick
from compile_gate.schema.measurement import Coverage, Flops, Region
from compile_gate.verdict import steps

pytestmark = pytest.mark.unit

IDS = ["commands/train", "commands/train/Net", "commands/train2", "commands/train2/Net"]


def region(graph, function="Net", **fields):
    return Region(name=function, function=function, graph_hash=graph, **{"grad": True, **fields})


def names(regions):
    return {region.name: region.graph_hash for region in regions}


def test_regions_of_one_class_are_numbered_and_equal_graphs_are_one():
    listed = [region("a"), region("b", call=1), region("a", call=2), region("c", grad=False)]
    assert names(named(listed, [])) == {"Net": "a", "Net[2]": "b", "Net[no_grad]": "c"}


def test_a_new_region_of_the_same_class_does_not_rename_the_others():
    known = named([region("a"), region("b", call=1)], [])
    listed = [region("new"), region("a", call=1), region("b", call=2)]
    assert names(named(listed, known)) == {"Net": "a", "Net[2]": "b", "Net[3]": "new"}


def test_a_region_with_a_label_stays_with_its_test_when_an_earlier_test_gets_the_same_graph():
    known = named([region("a", test="test_b"), region("b", test="test_b", grad=False)], [])
    listed = [region("b", test="test_a", grad=False), *known]
    assert names(named(listed, known)) == names(known)


def test_a_region_is_replayed_in_the_rank_that_called_it_although_no_lower_rank_compiles():
    now = measurement(coverage=Coverage(graph_runs=1, outside_ops=None, regions=(region("a", rank=1),)))
    assert selection.to_replay(selection.regions_by_rank(now)["Net"]).ranks == (1,)


def test_a_check_replays_changed_graphs_first_and_a_refresh_those_with_a_baseline():
    before = [region("a", "old"), region("b", "changed")]
    now = [region("a", "old"), region("c", "new"), region("d", "changed")]
    assert selection.by_priority(now, before, {"old", "changed"}, refreshing=False) == ["changed", "new", "old"]
    assert selection.by_priority(now, before, {"old", "changed"}, refreshing=True) == ["changed", "old", "new"]


def test_the_id_of_a_command_selects_its_regions():
    assert pick("commands/train", IDS) == IDS[:2]


def test_the_rules_of_a_command_apply_to_its_regions():
    config = parse_config(b'[[overrides]]\ncases = "*/train"\nflops = { severity = "off" }', "compile-gate.toml")
    rules = config.rules_for(IDS, "cpu")
    assert [name for name in IDS if "flops" not in rules[name].active()] == IDS[:2]


def script(*regions, inside_ops=1000):
    coverage = Coverage(graph_runs=10, outside_ops=None, inside_ops=inside_ops, regions=regions)
    return measurement(definition={"command": "train"}, coverage=coverage)


@pytest.mark.parametrize(
    ("now", "fails"),
    [
        pytest.param(script(region("a"), inside_ops=990), True, id="lost"),
        pytest.param(script(region("a"), inside_ops=2000), True, id="lost in a longer run"),
        pytest.param(script(region("a"), region("b", "Renamed"), inside_ops=990), False, id="renamed"),
        pytest.param(script(region("c", "Whole", parts=("Net", "Head"))), False, id="compiled as a whole"),
        pytest.param(script(region("a"), region("c", "Other"), inside_ops=2000), True, id="lost beside a new one"),
        pytest.param(script(region("a"), region("b", "Head"), region("c", "New")), False, id="added"),
    ],
)
def test_a_region_that_is_gone_fails_unless_another_does_its_work(now, fails):
    assert failed(judge(now, script(region("a"), region("b", "Head")))) == ({"fallback"} if fails else set())


def test_a_baseline_without_regions_and_a_removed_test_fail_nothing():
    old = script()
    old = dataclasses.replace(old, coverage=dataclasses.replace(old.coverage, regions=None))
    assert not failed(judge(script(region("a")), old))
    assert not failed(judge(script(), script(region("a", "test_it.py::test_a/Net"))))


@pytest.mark.parametrize(("shapes", "verdict"), [("same", "fail"), ("longer", "warn")])
def test_a_rise_in_cost_fails_only_for_a_call_of_the_same_shapes(shapes, verdict):
    before = measurement(definition={"region": "True", "shapes": "same"})
    now = measurement(definition={"region": "True", "shapes": shapes}, flops=Flops(per_call=4e9))
    _, result = steps.join_regions(case(), [case(now=now, before=before, reference=before)], [])
    assert result.verdict == verdict


def test_the_regions_that_were_left_out_are_named():
    (command,) = steps.join_regions(case(), [], ["Net[13]"])
    (note,) = command.findings
    assert (command.verdict, note.kind, note.details) == ("pass", "regions_left_out", ("`Net[13]`",))
