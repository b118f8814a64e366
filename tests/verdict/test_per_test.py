"""A pytest run is compared with its baseline test by test, on made records."""

import dataclasses

import pytest
from made import GPU, case, failed, judge, measurement

from compile_gate.engine.commands import reports
from compile_gate.engine.commands.region_names import named
from compile_gate.engine.regions import selection
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.commands import CommandEnded, PytestOutcome
from compile_gate.schema.measurement import CompileCost, Coverage, CudaGraphs, Event, Memory, PerTest, Region
from compile_gate.verdict.accept import accepted

pytestmark = pytest.mark.unit

EVENT = Event(kind="skip", operation="it", file="model.py", line=3)
LIMIT = dataclasses.replace(EVENT, kind="limit")
FAULTS = {
    "graph_breaks": {"graph_breaks": (EVENT,)},
    "recompiles": {"recompiles": (EVENT,)},
    "fallback": {"fallbacks": (LIMIT,)},
    "cudagraphs": {"cudagraphs": CudaGraphs(replays_per_call=0, events=(EVENT,))},
    "compile_cost": {"compile_cost": CompileCost(graphs=1, ops=500, guards=20, time_s=0)},
}


def figures(**fields):
    plain = {
        "coverage": Coverage(graph_runs=1, outside_ops=None, inside_ops=10, callables=("f",)),
        "fallbacks": (),
        "graph_breaks": (),
        "recompiles": (),
        "cudagraphs": CudaGraphs(replays_per_call=0),
        "compile_cost": CompileCost(graphs=1, ops=10, guards=20, time_s=0),
    }
    return PerTest(**plain | fields)


def process(test, of_test):
    """The report of a process that ran only this test."""
    sections = {name: getattr(of_test, name) for name in ("coverage", "fallbacks", *FAULTS.keys() - {"fallback"})}
    return measurement(tests={test: of_test}, **sections)


def run(skipped=(), without_compiles=(), **tests):
    outcomes = [
        PytestOutcome(test=test, outcome="skipped" if test in skipped else "passed")
        for test in (*tests, *without_compiles)
    ]
    ended = CommandEnded(code=0, ignored_the_stance=False, tests=tuple(outcomes))
    joined = reports.joined([process(*test) for test in tests.items()], GPU, (), ended)
    return dataclasses.replace(joined, definition={"command": "pytest"})


def stored(now, old=None, **more):
    return accepted(case(now=now), old, **more)


@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_in_a_known_test_fails_and_names_it_until_it_is_accepted(check):
    before = stored(run(a=figures(), b=figures(**FAULTS[check])))
    now = run(a=figures(**FAULTS[check]), b=figures(**FAULTS[check]))
    (finding,) = judge(now, before).findings
    assert (finding.check, finding.severity, finding.acceptable) == (check, "fail", True)
    assert finding.message.startswith("In `a`: ")
    assert not judge(now, stored(now, before)).findings


@pytest.mark.parametrize("check", FAULTS)
def test_the_same_in_a_test_that_is_added_renamed_or_removed_fails_nothing(check):
    plain, faulty = run(a=figures()), run(a=figures(), b=figures(**FAULTS[check]))
    assert not failed(judge(faulty, stored(plain)))
    assert not failed(judge(run(a=figures(), c=figures(**FAULTS[check])), stored(faulty)))
    assert not judge(plain, stored(faulty)).findings


def test_a_break_fails_in_a_test_whose_compiled_function_made_no_graph():
    no_graph = {
        "coverage": Coverage(graph_runs=0, outside_ops=None, inside_ops=0, callables=("f",)),
        "compile_cost": CompileCost(graphs=0, ops=0, guards=0, time_s=0),
    }
    before = stored(run(a=figures(), b=figures(**no_graph)))
    assert failed(judge(run(a=figures(), b=figures(**no_graph, graph_breaks=(EVENT,))), before)) == {"graph_breaks"}


def test_one_break_in_many_tests_is_one_finding():
    before = stored(run(a=figures(), b=figures()))
    (finding,) = judge(run(a=figures(graph_breaks=(EVENT,)), b=figures(graph_breaks=(EVENT,))), before).findings
    assert "`a`" in finding.message and "`b`" in finding.details[-1]


def test_a_test_that_no_longer_compiles_fails_unless_it_is_skipped():
    before = stored(run(a=figures(), b=figures()))
    (finding,) = judge(run(a=figures(), without_compiles=["b"]), before).findings
    assert (finding.kind, finding.subject, finding.severity) == ("region_gone", "f", "fail")
    assert not judge(run(a=figures(), without_compiles=["b"], skipped=["b"]), before).findings


def test_a_recompile_of_a_fixtures_code_may_move_to_another_test_but_may_not_be_new():
    recompiling = figures(recompiles=(EVENT,), shares_code=True)
    now = run(a=figures(), b=recompiling)
    assert not judge(now, stored(run(a=recompiling, b=figures()))).findings
    assert failed(judge(now, stored(run(a=figures(), b=figures())))) == {"recompiles"}


@pytest.mark.parametrize(("factor", "fails"), [(4, set()), (5, {"recompiles", "compile_cost"})])
def test_a_test_that_shares_code_may_not_compile_far_more_than_all_such_tests_did(factor, fails):
    def sharing(times):
        cost = CompileCost(graphs=1, ops=100 * times, guards=20, time_s=0)
        return figures(shares_code=True, recompiles=(dataclasses.replace(EVENT, count=times),), compile_cost=cost)

    before = stored(run(a=sharing(1), b=sharing(1)))
    assert failed(judge(run(a=sharing(2 * factor)), before)) == fails


@pytest.mark.parametrize(("lines", "fails"), [(10, set()), (11, {"fallback"})])
def test_fallbacks_in_new_tests_fail_beyond_their_bound_until_they_are_accepted(lines, fails):
    before = stored(run(a=figures()))
    now = run(a=figures(), b=figures(fallbacks=tuple(dataclasses.replace(LIMIT, line=1 + n) for n in range(lines))))
    assert failed(judge(now, before)) == fails
    assert not failed(judge(now, stored(now, before)))


@pytest.mark.parametrize(("factor", "fails"), [(16, set()), (17, {"memory"})])
def test_the_peak_memory_of_all_tests_fails_beyond_its_bound(factor, fails):
    def taking(gib):
        return dataclasses.replace(run(a=figures()), memory=Memory(peak_bytes=gib * 2**30, working_bytes=0))

    assert failed(judge(taking(factor), stored(taking(1)))) == fails


def test_a_budget_holds_for_the_whole_run_with_its_new_tests():
    now = run(a=figures(), b=figures(graph_breaks=(EVENT,)))
    assert failed(judge(now, stored(run(a=figures())), "graph_breaks = { max = 0 }")) == {"graph_breaks"}


def test_a_baseline_without_tests_stays_valid_and_still_holds_the_breaks():
    old = dataclasses.replace(facts_of(run(a=figures())), tests=None)
    grown = run(a=figures(**FAULTS["compile_cost"], recompiles=(EVENT,)))
    assert [finding.kind for finding in judge(grown, old).findings] == ["baseline_outdated"]
    assert failed(judge(run(a=figures(graph_breaks=(EVENT,))), old)) == {"graph_breaks"}


def test_a_partial_refresh_accepts_only_its_own_check_in_each_test():
    now = run(a=figures(graph_breaks=(EVENT,), recompiles=(EVENT,)))
    before = stored(now, stored(run(a=figures())), checks=frozenset({"graph_breaks"}))
    assert failed(judge(now, before)) == {"recompiles"}


def region(test, graph="g"):
    return Region(name="f", function="f", test=test, graph_hash=graph)


@pytest.mark.parametrize("graph", ["g", "changed"])
def test_a_region_of_several_tests_stays_with_the_test_that_it_is_known_by(graph):
    known = named([region("t::b")], [])
    assert [found.name for found in named([region("t::a", graph), region("t::b", graph)], known)] == ["t::b/f"]


def test_a_test_that_is_expected_to_fail_has_no_regions():
    coverage = Coverage(graph_runs=1, outside_ops=None, regions=(region("a"),))
    assert run(a=figures(coverage=coverage)).coverage.regions
    assert not run(a=figures(coverage=coverage), skipped=["a"]).coverage.regions


def test_the_order_of_regions_does_not_depend_on_the_workers():
    a, b = (figures(coverage=Coverage(graph_runs=1, outside_ops=None, regions=(region(test, test),))) for test in "ab")
    assert run(a=a, b=b).coverage.regions == run(b=b, a=a).coverage.regions


def test_a_region_that_a_change_touched_goes_before_those_of_new_tests():
    before = named([region("t::b", "b"), region("t::c", "c")], [])
    now = named([region("t::a", "a"), region("t::b", "b"), region("t::c", "changed")], before)
    assert selection.by_priority(now, before, {"t::b/f"}, refreshing=False) == ["t::c/f", "t::a/f", "t::b/f"]
