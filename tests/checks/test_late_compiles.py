"""A server's compiles after it is ready and its time until ready, judged and accepted on made records."""

import dataclasses

import pytest
from made import GPU, case, failed, judge, measurement, rules

from compile_gate.config.project import parse_config
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.commands import reports, warm_start
from compile_gate.engine.commands.printed import innermost_line
from compile_gate.errors import UsageError
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.cases import CaseSpec, CommandSpec
from compile_gate.schema.commands import CommandEnded, ServerEnded
from compile_gate.schema.measurement import CompileCost, Coverage, Event, Region
from compile_gate.schema.record import Location
from compile_gate.verdict.accept import accepted
from compile_gate.worker.commands.readiness import Readiness

pytestmark = pytest.mark.unit


def late(kind="dynamo", line=7, count=1):
    return Event(kind=kind, file="app.py", line=line, code=f"call {line}", count=count)


def server(*late_compiles, ready_s=10.0, cold_ready_s=None, **fields):
    cost = CompileCost(graphs=1, ops=100, guards=200, time_s=3, ready_s=ready_s, cold_ready_s=cold_ready_s)
    return measurement(definition={"command": "serve"}, late_compiles=late_compiles, compile_cost=cost, **fields)


def severities(judgement):
    return [(finding.kind, finding.severity) for finding in judgement.findings]


@pytest.mark.parametrize("kind", ["dynamo", "triton", "triton_autotuning", "cuda_graph"])
def test_a_new_compile_after_ready_fails_at_its_line_until_it_is_accepted(kind):
    now = server(late(kind))
    (finding,) = judge(now, server()).findings
    assert (finding.kind, finding.severity, finding.location.line) == ("late_compile", "fail", 7)
    baseline = accepted(case(now=now, before=server()), facts_of(server()))
    assert severities(judge(server(late(kind, line=9)), baseline)) == [("known_late_compile", "info")]


def test_a_compile_and_the_capture_that_follows_it_are_one_finding():
    (finding,) = judge(server(late("cuda_graph"), late("dynamo")), server()).findings
    assert finding.subject == "dynamo"


def test_a_further_capture_on_a_known_line_fails():
    assert failed(judge(server(late("cuda_graph", count=3)), server(late("cuda_graph", count=2)))) == {"recompiles"}


def test_inductors_autotuning_is_only_noted_since_a_warm_cache_hides_it():
    tuning = server(late("inductor_autotuning"))
    assert severities(judge(tuning, server())) == [("known_late_compile", "info")]
    assert severities(judge(server(), tuning)) == []


@pytest.mark.parametrize(
    ("count", "compiles_too", "fails"), [(100, False, False), (101, False, True), (500, True, False)]
)
def test_inductors_autotuning_fails_beyond_its_bound_unless_it_follows_a_known_compile(count, compiles_too, fails):
    known = [late()] * compiles_too
    assert bool(failed(judge(server(*known, late("inductor_autotuning", count=count)), server(*known)))) == fails


def test_a_recompile_that_moves_into_the_warm_up_is_a_gain():
    recompiles = (late("shape"),)
    judgement = judge(server(recompiles=recompiles), server(late(), recompiles=recompiles))
    assert severities(judgement) == [("fixed_events", "warn")]


def test_a_budget_fails_known_compiles_too():
    judgement = judge(server(late()), server(late()), "recompiles = { max_after_ready = 0 }")
    assert ("over_budget", "fail") in severities(judgement)


@pytest.mark.parametrize(
    ("now", "text", "expected"),
    [
        (server(ready_s=14.9, cold_ready_s=80), "", []),
        (server(ready_s=30), "", [("regressed", "warn")]),
        (server(cold_ready_s=200), "", [("regressed", "warn")]),
        (server(ready_s=30), 'time_severity = "fail"', [("regressed", "fail")]),
        (server(), 'max_ready_time = "8s"', [("over_budget", "fail")]),
        (server(cold_ready_s=60), 'max_cold_ready_time = "50s"', [("over_budget", "fail")]),
        (server(), 'max_cold_ready_time = "50s"', [("not_measured", "warn")]),
    ],
)
def test_the_time_until_ready_warns_of_a_large_rise_and_fails_a_budget(now, text, expected):
    assert severities(judge(now, server(cold_ready_s=60), f"compile_cost = {{ {text} }}")) == expected


def test_a_warm_refresh_keeps_the_cold_time_and_a_warm_one_that_barely_moved():
    old = facts_of(server(cold_ready_s=60))
    assert accepted(case(now=server(ready_s=12)), old).compile_cost == old.compile_cost
    cost = accepted(case(now=server(ready_s=40)), old).compile_cost
    assert (cost.ready_s, cost.cold_ready_s) == (40, 60)


@pytest.mark.parametrize(
    ("first_s", "was_cold", "refreshing", "expected"),
    [(11, False, False, False), (40, False, False, True), (11, True, False, True), (11, False, True, True)],
)
def test_a_server_starts_again_only_if_its_first_start_leaves_the_warm_time_in_doubt(
    first_s, was_cold, refreshing, expected
):
    spec = CaseSpec(id="commands/a", suite_file="", location=Location(file="", line=1), command=CommandSpec(run=("a",)))
    config = CaseConfig(
        spec=spec,
        runner="cpu",
        environment=GPU,
        rules=rules(),
        checks=frozenset({"compile_cost"}),
        stored=facts_of(server()),
        refreshing=refreshing,
    )
    assert warm_start.is_needed(config, first_s, was_cold=was_cold) == expected


def worker(function):
    regions = (Region(name=function, function=function, graph_hash="a"),)
    coverage = Coverage(graph_runs=1, outside_ops=None, inside_ops=100, regions=regions)
    return server(late(), coverage=coverage, recompiles=(late("shape"),))


@pytest.mark.parametrize(("functions", "copies"), [(["f"], 1), (["f", "f", "f"], 1), (["f", "g"], 2)])
def test_workers_that_compile_the_same_count_as_one_however_many_get_requests(functions, copies):
    ended = CommandEnded(code=0, ignored_the_stance=False, server=ServerEnded(ready_s=1))
    joined = reports.joined([worker(function) for function in functions], GPU, (), ended)
    assert (joined.compile_cost.ops, len(joined.recompiles)) == (100 * copies, copies)
    assert joined.late_compiles == (late(),)


def test_a_server_that_is_ended_before_it_is_ready_has_no_late_compiles_to_compare():
    ended = CommandEnded(code=0, ignored_the_stance=False, stopped=True, server=ServerEnded())
    part = dataclasses.replace(worker("f"), late_compiles=())
    assert reports.joined([part], GPU, (), ended).late_compiles is None


def test_the_ready_line_is_found_in_any_output_even_if_it_is_written_in_pieces(tmp_path):
    readiness = Readiness(tmp_path, r"^running on port \d+")
    with (tmp_path / "stderr.1").open("w") as output:
        print("loading\nrunning o", end="", file=output, flush=True)
        assert not readiness.is_ready()
        print("n port 80", end="", file=output, flush=True)
        assert readiness.is_ready()


def test_a_traceback_is_never_located_in_the_gates_own_startup_file(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/settings.json").touch()
    text = f'File "{tmp_path}/app.py", line 3\nFile "{tmp_path}/run/sitecustomize.py", line 9'
    assert innermost_line(text, tmp_path) == Location(file="app.py", line=3)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("ready = 'up'", "`ready` needs a `client`"),
        ("client = ['curl']", "`client` needs `ready`"),
        ("ready = '('\nclient = ['curl']", "no regular expression"),
        ("ready = '.*'\nclient = ['curl']", "matches an empty line"),
        ("ready = 'up'\nclient = 'curl localhost'", "list of words"),
        ("ready = 'up'\nclient = []", "needs a program"),
    ],
)
def test_a_wrong_server_is_refused(keys, said):
    with pytest.raises(UsageError, match=said):
        parse_config(f"[[commands]]\nname = 'a'\nrun = ['x']\n{keys}".encode(), "compile-gate.toml")
