"""The commands, as a user runs them."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
from made import case, results
from support import UNTIMED, Project

from compile_gate.schema.results_files import dump_results

SUITE = """
from helpers import inputs
from shop.model import pool

@case(params={"batch": [1, 8]}, backend="aot_eager")
def pooling(ctx, batch, scale=1):
    print('{"verdict": "fail"}\\n::error::from user code')
    return Workload(pool, inputs(batch), info={"scale": scale})

@case(devices="cuda")
def gpu_only(ctx): ...

@case(requires="no-such-package")
def needs_more(ctx): ...

@case(backend="aot_eager")
def sometimes(ctx):
    if "SKIP" in os.environ:
        ctx.skip("no checkpoint")
    return Workload(lambda x: x + 1, inputs(1))
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("recorded") / "project")
    project.write("src/shop/model.py", "def pool(x):\n    return x.sum(0) / x.abs().max()\n")
    project.write("gates/helpers.py", "import torch\ndef inputs(n):\n    return [(torch.randn(n, 8),)]\n")
    project.suite(SUITE, "gates/gate_s.py")
    project.first = project.gate("check", *UNTIMED)
    project.accepted = project.gate("refresh", "--from", project.results_file)
    return project


@pytest.fixture
def shop(recorded, tmp_path):
    return Project(shutil.copytree(recorded.root, tmp_path / "project"))


def test_a_first_run_fails_with_the_command_that_accepts_it(recorded):
    assert recorded.first.code == 1 and "To accept: compile-gate refresh --from" in recorded.first.output
    assert {case["id"]: case["verdict"] for case in recorded.first.results["cases"]} == {
        **dict.fromkeys(("s/pooling[batch=1]", "s/pooling[batch=8]", "s/sometimes"), "fail"),
        **dict.fromkeys(("s/gpu_only", "s/needs_more"), "skip"),
    }
    assert "from user code" not in recorded.first.output
    assert recorded.accepted.code == 0
    assert sorted(path.split("/", 2)[2] for path in recorded.baselines()) == [
        "s/pooling[batch=1].json",
        "s/pooling[batch=8].json",
        "s/sometimes.json",
    ]
    assert not [data for data in recorded.baselines().values() if str(recorded.root).encode() in data]


def test_unchanged_code_passes_from_any_folder_and_nothing_is_written(shop):
    shop.write("compile-gate.toml", "")
    files = {path: path.stat().st_mtime_ns for path in shop.root.rglob("*")}
    run = Project(shop.root / "gates").gate("check", *UNTIMED, "--json", "/dev/null")
    assert run.code == 0, run.output
    assert files == {path: path.stat().st_mtime_ns for path in shop.root.rglob("*")}


def test_a_regression_is_named_in_every_output_and_leaves_traces(shop, tmp_path):
    shop.edit("src/shop/model.py", "max()", "max().item()")
    outputs = [word for kind in ("markdown", "html", "junit") for word in (f"--{kind}", f"out/{kind}")]
    run = shop.gate("check", *UNTIMED, "-k", "batch=8", "--artifacts", "kept", *outputs)
    assert run.code == 1 and len(run.results["cases"]) == 1
    assert all(
        "src/shop/model.py:2" in text for text in (run.output, *(p.read_text() for p in shop.root.glob("out/*")))
    )
    kept = shop.root / "kept" / run.results["cases"][0]["artifacts"]
    assert "from user code" in (kept / "compiled-build.log").read_text()
    assert json.loads((kept / "profile.json").read_text())["traceEvents"]
    assert "dynamo_start" in next(kept.glob("compile-trace/*.log")).read_text()
    assert shop.gate("report", shop.results_file).code == 1


def test_skipping_with_a_baseline_is_an_error_and_prune_takes_only_what_is_gone(shop):
    shop.edit("gates/gate_s.py", "[1, 8]", "[1]")
    run = shop.gate("refresh", *UNTIMED, "--prune", "-k", "sometimes", SKIP="1")
    assert run.code == 3 and "although it has a baseline" in run.output and "no case any more" in run.output
    assert sorted(path.rpartition("/")[2] for path in shop.baselines()) == ["pooling[batch=1].json", "sometimes.json"]


def test_a_damaged_baseline_stops_check_and_refresh_replaces_it(shop):
    stored = shop.baselines()
    path = shop.root / next(name for name in stored if "sometimes" in name)
    path.write_text("<<<<<<< HEAD\n")
    run = shop.gate("check", *UNTIMED)
    assert run.code == 2 and f"{path}:1: has merge-conflict markers" in run.output and "Traceback" not in run.output
    assert "replaced" in shop.gate("refresh", *UNTIMED, "-k", "sometimes").output
    assert shop.baselines().keys() == stored.keys() and json.loads(path.read_text())["id"] == "s/sometimes"


def test_only_and_param_change_the_work(shop):
    run = shop.gate("check", "--only", "graph_breaks", "--param", "batch=8", "--param", "scale=2.5", "-k", "pooling")
    measured = run.measured("pooling[batch=8]")
    assert run.code == 0 and len(run.results["cases"]) == 1
    assert (measured["graph_breaks"], measured["kernels"], measured["timing"]) == ([], None, None)
    assert measured["about"]["info"] == {"scale": "2.5"}


def test_a_refresh_that_accepts_a_change_does_not_say_that_it_failed(shop):
    shop.edit("src/shop/model.py", "max()", "max().item()")
    shop.write("compile-gate.toml", "[rules]\ngraph_breaks = { max = 0 }")
    run = shop.gate("refresh", *UNTIMED, "-k", "batch=8", "-k", "somtimes")
    assert run.code == 0 and "graph breaks: 0 → 1" in run.output and "over the budget" in run.output
    assert not re.search("fail|regressed", run.output, re.IGNORECASE), run.output
    assert "-k `somtimes` matches no case. Did you mean 's/sometimes'?" in run.output


def test_a_budget_that_binds_nothing_is_an_error_and_the_results_are_kept(shop):
    shop.write("compile-gate.toml", '[[overrides]]\ncases = "sometimes"\ncustom = { metrics = { top1 = { min = 1 } } }')
    run = shop.gate("check", *UNTIMED, "-k", "sometimes")
    assert run.code == 2 and "overrides[0].custom.metrics.top1: none of its cases has such a metric" in run.output
    assert run.measured("sometimes") and shop.gate("report", shop.results_file).code == 2


def test_a_check_that_ends_early_leaves_no_older_report(shop):
    older = [shop.write(name, "older") for name in ("r.json", "r.md")]
    run = shop.gate("check", "--only", "no_such_check", "--json", "r.json", "--markdown", "r.md")
    assert run.code == 2 and not any(path.exists() for path in older)


@pytest.mark.parametrize("command", [["report"], ["refresh", "--from"]])
@pytest.mark.parametrize("cases", [(), (case(verdict="skip", skip_reason="no GPU"),)], ids=["none", "all skipped"])
def test_results_without_a_case_exit_2(project, command, cases):
    project.write("r.json", dump_results(results(*cases)))
    run = project.gate(*command, "r.json")
    assert run.code == 2 and "No case ran" in run.output and "PASS" not in run.output


def test_refresh_names_results_of_another_commit(project):
    head = project.commit()
    for commit in (head, "a" * 40):
        project.write("r.json", dump_results(results(case(), commit=commit)))
        run = project.gate("refresh", "--from", "r.json")
        assert run.code == 0 and ("These results are of commit aaaaaaaaaaaa" in run.output) == (commit != head)


def test_list_shows_cases_and_their_rules(shop):
    shop.write("compile-gate.toml", '[[overrides]]\ncases = "batch=8"\nmemory = { max = "12GiB" }')
    output = shop.gate("list").output
    assert "s/pooling[batch=8]  (gates/gate_s.py:9)\n    memory.max = 12 GiB\ns/gpu_only" in output
    assert "skipped: it requires no-such-package" in output


def test_an_empty_shard_passes(shop):
    run = shop.gate("check", "-k", "sometimes", "--shard", "2/2")
    assert (run.code, run.results["cases"], run.results["shard"]) == (0, [], {"index": 2, "count": 2})


@pytest.mark.parametrize(
    ("arguments", "files", "message"),
    [
        (["--only", "graph_break"], {}, "Did you mean 'graph_breaks'"),
        (["--shard", "0/2"], {}, "I from 1 to N"),
        (["--device", "gpu"], {}, "auto, cpu, cuda"),
        (["--runner", "../x"], {}, "--runner"),
        (["--markdown", "gates"], {}, "no file can be written"),
        (["nowhere"], {}, "no such file"),
        (["--against", "main"], {}, "needs a git repository"),
        (["-k", "poolnig"], {}, "matches no case"),
        (["-k", "gpu_only"], {}, "No case ran"),
        (
            [],
            {"compile-gate.toml": '[[overrides]]\ncases = "s/polling*"'},
            "overrides[0].cases: 's/polling*' matches no case",
        ),
        ([], {"gate_t.py": "import no_such_module"}, "gate_t.py:1: gate_t.py cannot be imported"),
        (
            [],
            {"gate_s.py": "from compile_gate import case\n@case\ndef sometimes(ctx): ..."},
            "the id 's/sometimes' is taken",
        ),
    ],
)
def test_wrong_usage_exits_2_with_one_message(shop, arguments, files, message):
    for name, text in files.items():
        shop.write(name, text)
    run = shop.gate("check", *arguments)
    assert run.code == 2 and message in run.output and "Traceback" not in run.output, run.output


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["report", "r.json"], ["refresh", "--from", "r.json", "r.json"]]
)
def test_some_commands_never_import_torch(project, arguments):
    project.write("r.json", dump_results(results(case())))
    project.write("torch.py", "raise SystemExit(99)")
    command = [sys.executable, "-m", "compile_gate", *arguments]
    assert subprocess.run(command, cwd=project.root, env=os.environ | {"PYTHONPATH": str(project.root)}).returncode == 0


@pytest.mark.parametrize(("variables", "colour"), [({"NO_COLOR": ""}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_told_not_to(project, variables, colour):
    project.write("r.json", dump_results(results(case())))
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", **variables}
    subprocess.run(project.arguments("report", "r.json"), cwd=project.root, env=environment, stdout=theirs, check=True)
    assert (b"\x1b[" in os.read(ours, 10_000)) == colour


def test_init_overwrites_nothing_and_its_suite_passes_once_refreshed(project):
    project.write(".github/workflows/compile-gate.yml", "mine")
    assert project.gate("init").output.count("created") == 2
    assert "created" not in project.gate("init").output
    assert (project.root / ".github/workflows/compile-gate.yml").read_text() == "mine"
    refreshed = project.gate("refresh")
    assert refreshed.code == 0, refreshed.output
    timing = json.loads(*project.baselines().values())["timing"]
    assert len(timing["subject"]["typical_us"]) == len(timing["eager"]["typical_us"]) == 5
    assert project.gate("check", *UNTIMED).results["verdict"] == "pass"
