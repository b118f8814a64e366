"""Cases with several ranks: every check on every rank, the collectives, and ranks that fail."""

import dataclasses
import json
import subprocess
import sys
import time

import psutil
import pytest
from made import failed, judge, measurement
from support import TESTS, Project

from compile_gate import case
from compile_gate.config.checks import Rules
from compile_gate.declare import DeclarationError
from compile_gate.engine.cases import rank_divergence
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.ranks.watch import RankWatch
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.measurement import Event, Kernels, of_ranks
from compile_gate.schema.protocol import Issued
from compile_gate.schema.record import Location

SUITE = "gate_ranks.py"
PARALLEL = ("ddp", "fsdp", "tensor_parallel")
HARMLESS = (
    *PARALLEL,
    "fsdp_bfloat16",
    "fsdp_compiled_whole",
    "fsdp_inference",
    "moved_all_reduce",
    "as_under_torchrun",
)
TWO = {"ranks": "2", "process_group": "gloo"}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def runs(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ranks") / "project", request.param)
    project.copy(TESTS / "suites" / SUITE)
    project.write("compile-gate.toml", 'hang_timeout = "10s"')
    before = project.gate("refresh", SIDE="before")
    assert before.code == 0, before.output
    return project, project.gate("check", SIDE="after")


def only(run, name):
    (finding,) = [each for each in run.findings(name) if not each["caused_by"]]
    return finding


@pytest.mark.slow
class TestOnTwoRanks:
    @pytest.mark.parametrize("name", HARMLESS)
    def test_unchanged_and_harmless_cases_pass(self, runs, name):
        assert runs[1].case(name)["verdict"] == "pass", runs[1].output

    @pytest.mark.parametrize("name", PARALLEL)
    def test_gradients_are_compared_on_each_rank(self, runs, name):
        first = runs[1].measured(name)
        (second,) = first["other_ranks"]
        assert all(each["values"]["tallies"]["gradients"]["compared"] >= 4 for each in (first, second))

    def test_a_second_refresh_changes_no_baseline(self, runs):
        project, before = runs[0], runs[0].baselines()
        patterns = [word for name in PARALLEL for word in ("-k", f"ranks/{name}")]
        assert project.gate("refresh", *patterns, SIDE="before").code == 0 and project.baselines() == before

    def test_the_report_says_what_was_not_judged(self, runs):
        if runs[1].measured("ddp")["definition"]["process_group"] == "gloo":
            assert "ranks shared one device, over gloo, so times are not judged" in runs[1].output
        assert "One process played rank 0 of 64, so values and times are not judged" in runs[1].output

    def test_breaks_by_design_are_shown_apart(self, runs):
        (note,) = runs[1].findings("fsdp_compiled_whole", "graph_breaks", "info")
        figures = {each["name"]: each["now"] for each in runs[1].case("fsdp_compiled_whole")["figures"]}
        assert note["kind"] == "breaks_by_design" and figures["graph breaks"] == 0

    @pytest.mark.parametrize(
        ("name", "check", "ranks", "code"),
        [
            ("extra_all_reduce[backend=inductor]", "collectives", [0, 1], "dist.all_reduce(peak"),
            ("extra_all_reduce[backend=aot_eager]", "collectives", [0, 1], "dist.all_reduce(peak"),
            ("wider_all_reduce", "collectives", [0, 1], None),
            ("wrong_on_rank_1", "numerics", [1], "z = y *"),
            ("wrong_from_rank_1", "numerics", [0, 1], "share = x.sin()"),
            ("recompile_on_rank_1", "recompiles", [1], None),
            ("other_graph_on_rank_1", "collectives", [1, 0], "y.clamp"),
            ("lone_broadcast", "collectives", [1, 0], "dist.broadcast"),
            ("lone_all_reduce", "collectives", [1, 0], "dist.all_reduce(y.clone())"),
            ("raises", "fallback", [1], "y[99]"),
            ("simulated", "collectives", [], "loss.backward()"),
            ("backward_on_another_thread", "collectives", [], "loss.backward()"),
            *((f"wrong_gradient_in_bfloat16[kind={kind}]", "gradients", [0, 1], None) for kind in PARALLEL),
        ],
    )
    def test_a_fault_is_one_finding_with_its_ranks_and_its_line(self, runs, name, check, ranks, code):
        project, run = runs
        finding = only(run, name)
        assert (finding["check"], finding["ranks"]) == (check, ranks)
        assert code is None or finding["location"] == project.line_of(SUITE, code)

    def test_inductor_leaves_each_collective_at_its_own_line(self, runs):
        events = runs[1].measured("extra_all_reduce[backend=inductor]")["collectives"]["events"]
        assert sorted(each["code"][:20] for each in events) == ["dist.all_reduce(peak", "dist.all_reduce(tota"]

    def test_a_rank_that_exits_or_hangs_is_named_and_no_process_is_left(self, runs):
        project, run = runs
        (exited,), (hung,) = run.case("exits")["errors"], run.case("hangs")["errors"]
        assert exited["message"] == "Rank 1: The worker exited with code 7."
        assert hung["message"].startswith("Rank 1 hung") and hung["location"] == project.line_of(SUITE, "time.sleep")
        assert not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(project.root)]


@pytest.mark.slow
@pytest.mark.weekly
def test_four_ranks_pass(tmp_path):
    project = Project(tmp_path / "project")
    project.copy(TESTS / "suites" / SUITE)
    patterns = [word for name in PARALLEL for word in ("-k", f"ranks/{name}")]
    assert project.gate("refresh", *patterns, RANKS="4").code == 0
    run = project.gate("check", *patterns, RANKS="4")
    assert run.results["verdict"] == "pass", run.output
    assert {len(json.loads(data)["other_ranks"]) for data in project.baselines().values()} == {3}


@pytest.mark.slow
def test_accelerate_joins_the_process_group_of_the_gate(project):
    project.suite(
        """
        class Model(nn.Linear):
            def forward(self, x):
                return super().forward(x).relu()

        @case(ranks=2, backend="aot_eager")
        def prepared(ctx):
            from accelerate import Accelerator
            accelerator = Accelerator(cpu=True)
            assert (accelerator.process_index, accelerator.num_processes) == (ctx.rank, 2)
            return Workload(accelerator.prepare(Model(16, 4)), [(torch.randn(8, 16) + ctx.rank,)], grad=True)
        """
    )
    run = project.gate("refresh")
    assert run.code == 0, run.output
    assert run.measured("prepared")["collectives"]


@pytest.mark.slow
def test_ranks_are_compared_with_the_base_revision(tmp_path):
    project = Project(tmp_path / "project")
    project.copy(TESTS / "suites" / SUITE)
    project.commit()
    project.edit(SUITE, 'os.environ.get("SIDE") == "after"', "True")
    run = project.gate("check", "--against", "HEAD", "-k", "recompile_on_rank_1", "-k", "moved_all_reduce")
    assert only(run, "recompile_on_rank_1")["ranks"] == [1] and run.case("moved_all_reduce")["verdict"] == "pass"


COMPILES_AND_WAITS = """import torch
from compile_gate.worker import stack_answers
stack_answers.start(input(), input())
for _ in range(15):
    torch.compiler.reset()
    torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(torch.ones(2))
input()
"""


@pytest.mark.slow
def test_a_rank_can_be_asked_for_its_stack_at_any_moment(tmp_path):
    (script := tmp_path / "größe.py").write_text(COMPILES_AND_WAITS)
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, text=True) as rank:
        watch, seen_compiling = RankWatch(rank, tmp_path, tmp_path), False
        print(watch.stack_pipe, watch.stack_file, sep="\n", file=rank.stdin, flush=True)
        waiting, give_up_at = Location(file="größe.py", line=7), time.monotonic() + 600
        while (line := watch.line()) != waiting and rank.poll() is None and time.monotonic() < give_up_at:
            seen_compiling |= watch.is_compiling()
            watch.ask_for_stack()
            time.sleep(0.001)
        rank.communicate("\n")
    assert rank.returncode == 0 and seen_compiling and line == waiting


@pytest.mark.parametrize(
    "arguments", [{"ranks": 0}, {"ranks": True}, {"ranks": "2"}, {"ranks": 1000}, {"simulate": True}]
)
def test_wrong_ranks_are_refused(arguments):
    with pytest.raises(DeclarationError, match="ranks"):
        case(**arguments)


@pytest.mark.parametrize(
    ("gpus", "simulate", "backend", "is_timed"),
    [(4, False, "nccl", True), (3, False, "gloo", False), (0, False, "gloo", False), (4, True, "fake", False)],
)
def test_times_are_judged_only_with_a_gpu_for_each_rank(gpus, simulate, backend, is_timed):
    spec = CaseSpec(id="s/f", suite_file="f", location=Location(file="f", line=1), ranks=4, simulate=simulate)
    environment, rules = measurement().environment, Rules()
    case_config = CaseConfig(
        spec=spec, runner="r", environment=environment, rules=rules, checks=rules.active(), gpus=gpus
    )
    assert (case_config.process_group, bool(case_config.timed), bool(case_config.recorded)) == (
        backend,
        is_timed,
        not simulate,
    )


def test_a_finding_stands_once_with_the_ranks_that_have_it():
    def on(*kernels):
        return of_ranks([measurement(definition=TWO, kernels=Kernels(per_call=each)) for each in kernels])

    def said(now):
        return [each.message for each in judge(now, on(20, 20, 20)).findings if each.severity == "fail"]

    assert said(on(20, 21, 20)) == []
    assert said(on(20, 30, 40)) == ["Ranks 1 and 2: Kernels rose from 20 to 30 (+50%)."]
    assert said(on(30, 30, 40)) == ["All ranks: Kernels rose from 20 to 30 (+50%)."]


def test_to_simulate_ranks_that_were_real_must_be_accepted():
    simulated = measurement(definition=TWO | {"process_group": "fake"})
    assert failed(judge(simulated, measurement(definition=TWO))) and not failed(judge(simulated, simulated))


def test_graphs_may_differ_if_the_rule_says_so():
    divergence = rank_divergence.of_graphs([[Event(kind="sin")], [Event(kind="cos")]])
    now = dataclasses.replace(of_ranks([measurement(definition=TWO)] * 2), other_graphs=divergence)
    assert failed(judge(now, now)) == {"collectives"}
    assert not failed(judge(now, now, "collectives = { allow_different_graphs = true }"))


def test_a_rank_that_is_only_behind_or_in_another_group_has_not_parted():
    def issued(kind, *ranks):
        return Issued(group=str(ranks), ranks=ranks, size_bytes=4, event=Event(kind=kind))

    reduce, gather = issued("all_reduce", 0, 1), issued("all_gather", 0, 1)
    assert rank_divergence.of_collectives([[reduce, gather], [reduce]]) is None
    assert rank_divergence.of_collectives([[reduce, issued("broadcast", 0)], [reduce]], finished=[0, 1]) is None
    assert rank_divergence.of_collectives([[reduce, gather], [reduce]], finished=[1]).steps[1] is None
    assert rank_divergence.of_collectives([[reduce, gather], [gather]])
