"""The regions of an unchanged script get the checks of a suite's cases."""

import json

import pytest
from support import TESTS, Project, before_and_after

from compile_gate.system import isolation

pytestmark = pytest.mark.slow

SCRIPT = "many_regions.py"
TORCHRUN = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
HARMLESS = ["Net", "Net[no_grad]", "AdamW.step", "Trainer.step", "logged"]
ENDLESS = """
import itertools, torch, model
f = torch.compile(model.f, backend="aot_eager")
weight = torch.ones(256, 256, requires_grad=True)
for step in itertools.count():
    print(f"loss={f(weight).sum().item() + step:.3f}")
"""


def command(name, *run, more=""):
    return f'[[commands]]\nname = "{name}"\nrun = {json.dumps(run)}\n{more}\n'


def causes(run, name):
    return [finding for finding in run.findings(name) if not finding["caused_by"]]


@pytest.fixture(scope="module")
def many(tmp_path_factory, device):
    project = Project(tmp_path_factory.mktemp("regions") / "project", device)
    project.copy(TESTS / "scripts" / SCRIPT)
    project.write("compile-gate.toml", command("many", "python", SCRIPT))
    return project, *before_and_after(project)


def test_each_outermost_callable_is_a_case_and_blocks_with_one_graph_are_one(many):
    _, before, _ = many
    names = [*HARMLESS, "Block", "shifted", "product", "dropped", "ticking"]
    expected = {"commands/many", *(f"commands/many/{name}" for name in names)}
    assert before.code == 0 and {case["id"] for case in before.results["cases"]} == expected, before.output


@pytest.mark.parametrize("name", HARMLESS)
def test_correct_code_passes(many, name):
    _, before, after = many
    assert before.case(name)["verdict"] == after.case(name)["verdict"] == "pass", before.output + after.output
    judged = {status["check"] for status in after.case(name)["checks"] if status["status"] == "judged"}
    assert judged >= {"state", "kernels", "flops", "memory", "host_work"}


@pytest.mark.parametrize(
    ("name", "check", "code"),
    [
        ("Block", "gradients", "halves the gradient"),
        ("shifted", "numerics", "a wrong output"),
        ("product", "flops", "a wider dtype"),
    ],
)
def test_a_fault_fails_at_its_line(many, name, check, code):
    project, before, after = many
    finding = causes(after, name)[0]
    assert before.case(name)["verdict"] == "pass", before.output
    assert (finding["check"], finding["location"]) == (check, project.line_of(SCRIPT, code)), after.output


def test_a_lost_compile_and_a_new_break_fail_the_command_once(many):
    project, _, after = many
    found = {finding["kind"]: finding for finding in after.findings("commands/many")}
    assert found["region_gone"]["subject"] == "dropped"
    assert found["new_event"]["location"] == project.line_of(SCRIPT, "a new break")
    assert not after.findings("logged")
    assert [file for file in after.results["orphans"] if "dropped" in file]


def test_a_new_region_gets_its_values_checked_and_does_not_fail(many):
    case = many[2].case("added")
    assert case["verdict"] == "pass" and [finding["kind"] for finding in case["findings"]] == ["new_region"]
    assert {"check": "numerics", "status": "judged"}.items() <= case["checks"][0].items()


def test_state_that_cannot_be_put_back_is_not_taken_for_a_fault(many):
    case = many[1].case("ticking")
    assert (case["verdict"], [finding["kind"] for finding in case["findings"]]) == ("warn", ["not_replayed"])


def test_the_replays_do_not_change_the_scripts_course(many):
    first_run, replay = (many[0].root.parent / "courses.txt").read_text().splitlines()[:2]
    assert replay == first_run


def test_the_replay_leaves_the_first_runs_files_where_linux_allows_an_overlay(many, tmp_path):
    project = many[0]
    trial = isolation.Isolation([str(project.root)], [], str(tmp_path), "/usr", use_mounts=True)
    lines = len((project.root / "losses.txt").read_text().splitlines())
    assert (lines == 3) == (isolation.best_method(trial) == "overlay")


@pytest.mark.parametrize(
    ("way", "region"), [("ddp", "Sequential"), pytest.param("fsdp", "FSDPBlock", marks=pytest.mark.weekly)]
)
def test_ranks_replay_a_region_together(tmp_path, device, way, region):
    project = Project(tmp_path / "project", device)
    project.copy(TESTS / "scripts/sharded.py")
    project.write("compile-gate.toml", command("train", *TORCHRUN, "sharded.py", way, more=f"regions = [{region!r}]"))
    before, after = before_and_after(project)
    assert before.results["verdict"] == "pass" and before.measured(region)["other_ranks"], before.output
    finding = causes(after, region)[0]
    assert (finding["check"], finding["ranks"]) == ("gradients", [0, 1]), after.output


def test_an_endless_script_is_gated_against_a_revision_without_any_file(project):
    project.write("model.py", "def f(x):\n    return x @ x")
    project.write("train.py", ENDLESS)
    project.commit()
    project.edit("model.py", "x @ x", "x @ x @ x")
    run = project.gate("check", "--against", "HEAD", "--calls", "3", "--", "python", "-B", "train.py")
    assert run.measured("commands/train")["coverage"]["graph_runs"] == 3, run.output
    assert [finding["check"] for finding in causes(run, "f")] == ["flops"], run.output
    assert "sitecustomize" not in run.output and "compile-gate refresh" not in run.output
    assert project.git("status", "--short") == "M model.py"


def test_a_module_that_wraps_a_training_function_is_replayed_with_that_functions_state(project):
    project.write(
        "train.py",
        """
        import os, torch
        agent = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(agent.parameters(), lr=0.1, momentum=0.9)

        def update(x):
            optimizer.zero_grad()
            loss = agent(x).square().mean()
            (loss * (0.5 if os.environ["SIDE"] == "after" and torch.compiler.is_compiling() else 1)).backward()
            optimizer.step()
            return loss.detach()

        class Wrapper(torch.nn.Module):
            def __init__(self, function):
                super().__init__()
                self.function = function

            def forward(self, x):
                return self.function(x)

        step = torch.compile(Wrapper(update), backend="eager")
        for _ in range(3):
            step(torch.randn(2, 4))
        """,
    )
    project.write("compile-gate.toml", command("train", "python", "train.py") + 'regions = ["Wrapper"]')
    before, after = before_and_after(project, "--only", "numerics,gradients,state")
    assert before.case("Wrapper")["verdict"] == "pass", before.output
    assert "gradients" in after.failed("Wrapper"), after.output


def test_a_rise_that_the_base_revision_has_too_only_warns(project):
    project.write("model.py", "def f(x):\n    return x @ x")
    project.write("train.py", ENDLESS)
    project.write("compile-gate.toml", command("train", "python", "train.py", more="calls = 2"))
    assert project.gate("refresh", "--only", "flops,fallback").code == 0
    project.edit("model.py", "x @ x", "x @ x @ x")
    project.commit()
    run = project.gate("check", "--only", "flops,fallback", "--base", "HEAD", "-k", "commands/train/f")
    (finding,) = run.findings("f", "flops", "warn")
    assert run.code == 0 and finding["inherited"], run.output


def test_calls_also_ends_the_eager_run_and_regions_can_be_turned_off(project):
    project.write("model.py", "def f(x):\n    return x @ x")
    project.write("train.py", ENDLESS)
    more = "calls = 4\nregions = []\nvalues = { loss = 'loss=(\\S+)' }"
    project.write("compile-gate.toml", command("train", "python", "train.py", more=more))
    run = project.gate("refresh")
    assert run.results["verdict"] == "pass" and len(run.results["cases"]) == 1, run.output
    assert len(run.measured("train")["outputs"]["sketches"][0]["steps"]) == 4


def test_a_command_that_fails_both_ways_is_reported_with_the_compiled_runs_message(project):
    project.write(
        "run.py",
        """
        import torch
        torch.compile(lambda x: x.sin(), backend=lambda graph, _: [][0])(torch.ones(1))
        raise KeyError("only the eager run gets here")
        """,
    )
    project.write("compile-gate.toml", command("run", "python", "run.py"))
    (error,) = project.gate("refresh").case("run")["errors"]
    assert "IndexError" in error["message"] and "KeyError" not in error["log"]


def test_a_command_that_never_compiles_is_told_what_was_seen(project):
    project.write("compile-gate.toml", command("run", "python", "-c", "pass"))
    (finding,) = project.gate("refresh").findings("run")
    assert finding["details"] == ["The gate saw 1 Python process, and none of them called `torch.compile`."]


def test_each_test_has_its_own_regions_and_a_process_that_is_killed_leaves_its_report(project):
    project.write(
        "test_it.py",
        """
        import os, signal, torch
        def test_sine():
            torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(4))
        def test_cosine():
            torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(4))
            os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    project.write("compile-gate.toml", command("tests", "sh", "-c", "python -m pytest -q test_it.py; true"))
    run = project.gate("refresh")
    names = [f"commands/tests/test_it.py::test_{name}/lambda" for name in ("sine", "cosine")]
    assert [case["id"] for case in run.results["cases"]] == ["commands/tests", *names], run.output
    assert run.results["verdict"] == "pass", run.output


def test_a_value_that_is_no_number_costs_only_the_checks_of_values(project):
    project.write(
        "run.py", "import torch\ntorch.compile(torch.sin, backend='eager')(torch.ones(1))\nprint('loss=None')"
    )
    more = "regions = []\nvalues = { loss = 'loss=(\\S+)' }"
    project.write("compile-gate.toml", command("run", "python", "run.py", more=more))
    case = project.gate("refresh").case("run")
    assert {error["check"] for error in case["errors"]} == {"numerics", "outputs"}
    assert case["measurement"]["coverage"]["graph_runs"] == 1
