"""The action and the workflow templates."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from made import case, results
from support import PATH, REPOSITORY, TESTS, tool

from compile_gate.schema.cases import Shard
from compile_gate.schema.results_files import dump_results

ACTIONS = ["action.yml", "no-upload/action.yml"]
WORKFLOWS = sorted([*REPOSITORY.glob("templates/*.yml"), *REPOSITORY.glob(".github/workflows/*.yml")])


@pytest.mark.parametrize(
    "command",
    [
        ["actionlint", "-config-file", ".github/actionlint.yaml", *WORKFLOWS],
        ["zizmor", "--offline", *ACTIONS, *WORKFLOWS],
        ["check-jsonschema", "--builtin-schema", "vendor.github-actions", *ACTIONS],
        ["check-jsonschema", "--builtin-schema", "vendor.github-workflows", *WORKFLOWS],
    ],
    ids=lambda command: command[0],
)
def test_linters_are_clean(command):
    done = subprocess.run([tool(command[0]), *command[1:]], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_action_needs_what_the_package_needs_but_torch():
    declared = re.search(r"\ndependencies = \[(.*?)\n\]", (REPOSITORY / "pyproject.toml").read_text(), re.DOTALL)[1]
    assert re.findall(r'"(.*)"', declared)[1:] == (REPOSITORY / "action/requirements.txt").read_text().splitlines()


def test_the_action_uses_others_only_by_commit_and_its_copy_uses_none():
    pinned, copy = ((REPOSITORY / name).read_text() for name in ACTIONS)
    assert [bool(re.search(r"@[0-9a-f]{40} #", line)) for line in re.findall(r"uses:.*", pinned)] == [True]
    assert "uses:" not in copy and "zizmor" not in pinned
    assert copy == runpy.run_path(REPOSITORY / "scripts/action_without_upload.py")["without_upload"]()


def test_init_writes_the_template_for_one_runner():
    scaffold = REPOSITORY / "src/compile_gate/cli/scaffold/workflow.yml"
    assert scaffold.read_text() == (REPOSITORY / "templates/single.yml").read_text()


def run_steps(project, python=sys.executable, **inputs):
    """Both steps of the action, and their outputs."""
    temp = project.root.parent
    variables = {f"INPUT_{name.upper()}": value for name, value in inputs.items()}
    variables |= {
        "RUNNER_TEMP": str(temp),
        "GITHUB_OUTPUT": str(temp / "out"),
        "GITHUB_STEP_SUMMARY": str(temp / "summary"),
    }
    for step in ("measure", "publish"):
        subprocess.run(
            [python, REPOSITORY / "action/run.py", step], cwd=project.root, env=os.environ | variables, check=True
        )
        outputs = dict(line.split("=", 1) for line in (temp / "out").read_text().splitlines())
        variables["RESULTS_FOLDER"] = outputs["folder"]
    return outputs, (temp / "summary").read_text()


def write_shards(project, *indexes):
    for index in indexes:
        project.write(
            f"results/{index}/results.json",
            dump_results(results(case(f"s/f{index}"), shard=Shard(index=index, count=2))),
        )


@pytest.mark.parametrize(
    ("shards", "verdict", "code"), [((1, 2), "pass", "0"), ((1,), "error", "3"), ((), "error", "2")]
)
def test_report_merges_what_was_downloaded(project, shards, verdict, code):
    write_shards(project, *shards)
    outputs, summary = run_steps(project, command="report", paths="results", comment="never")
    assert (outputs["verdict"], outputs["exit-code"], outputs["passed"]) == (verdict, code, str(len(shards)))
    assert summary == Path(outputs["markdown"]).read_text()
    assert json.loads(Path(outputs["results"]).read_text())["verdict"] == verdict


def test_inputs_never_reach_a_shell(project):
    outputs, summary = run_steps(project, paths="'$(touch owned)' ;`id`", comment="never")
    assert outputs["exit-code"] == "2" and "no such file" in summary
    assert not (project.root / "owned").exists()


def test_paths_are_never_run_as_a_command(project):
    project.commit()
    outputs, summary = run_steps(project, paths="touch owned", against="HEAD", comment="never")
    assert outputs["exit-code"] == "2" and "no such file" in summary
    assert not (project.root / "owned").exists()


@pytest.mark.slow
def test_report_runs_in_a_bare_python_and_leaves_it_bare(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "bare"], check=True)
    before = sorted((tmp_path / "bare").rglob("*.dist-info"))
    write_shards(project, 1, 2)
    outputs, _ = run_steps(project, tmp_path / "bare/bin/python", command="report", paths="results", comment="never")
    assert outputs["verdict"] == "pass"
    assert sorted((tmp_path / "bare").rglob("*.dist-info")) == before


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["pull_request", "private_push"])
def test_under_act(tmp_path, flow):
    tool("act"), tool("ip"), tool("git-lfs")
    if subprocess.run([tool("unshare"), "-n", "true"], capture_output=True).returncode:
        pytest.skip("`unshare` cannot make a network namespace here, and act reaches out without one")
    command = ["unshare", "-n", sys.executable, TESTS / "act_flow.py", flow, tmp_path]
    done = subprocess.run(command, env=os.environ | {"PATH": PATH}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
