"""Plugins in real runs: their checks, their builders, and all the ways in which they can break."""

import subprocess
import sys

import pytest
from support import REPOSITORY, UNTIMED, Project

FEW_CHECKS = ("--only", "numerics,fallback,kernels,compile_cost,widths,total")
SUITE = """
    WIDTH = 4

    @case(backend="eager")
    def f(ctx): return Workload(lambda x: x.sin(), [(torch.ones(WIDTH),)])
"""
CHECKS = """
    from compile_gate.plugins import CheckResult

    def widths(build):
        return CheckResult({"output": len(build.run()[0])})

    def total(build):
        return CheckResult({"sum": lambda outputs: outputs[0].mean()})

    CHECKS = {"widths": widths, "total": total}
"""
BUILDERS = """
    import torch
    from compile_gate.plugins import BuiltModel

    def saved(context):
        program = torch.export.export(context.module, context.example.args)
        file = context.folder / "model.pt2"
        torch.export.save(program, file)
        return BuiltModel(lambda: torch.export.load(file).module(), files=[file], program=program, nodes={"sin": 1})

    def broken(context):
        raise KeyError("no such engine")

    BUILDERS = {"saved": saved, "shifted": lambda context: lambda x: context.module(x) + 1, "broken": broken}
"""


def statuses(run, name="f"):
    return {status["check"]: status["status"] for status in run.case(name)["checks"]}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("recorded") / "project")
    project.suite(SUITE)
    project.write("mine.py", CHECKS)
    project.write("compile-gate.toml", 'plugins = ["mine"]')
    run = project.gate("refresh", *FEW_CHECKS)
    assert run.code == 0, run.output
    project.commit()
    return project


@pytest.fixture
def with_checks(recorded, tmp_path):
    Project(tmp_path).copy(recorded.root)
    return Project(tmp_path / "project")


def test_a_metric_that_rises_fails_and_its_results_need_no_plugin(with_checks):
    project = with_checks
    project.edit("gate_s.py", "WIDTH = 4", "WIDTH = 8")
    run = project.gate("check", "--only", "widths,total")
    assert run.failed("f") == {"widths"} and statuses(run)["total"] == "judged", run.output
    project.write("mine.py", "open('imported', 'w')")
    report = project.gate("report", project.results_file, "--markdown=c.md", "--html=c.html", "--scorecard=s.md")
    assert report.code == 1 and "rose from 4 to 8" in (project.root / "c.md").read_text()
    assert "widths: output" in (project.root / "s.md").read_text()
    assert "widths output: 4 → 8" in project.gate("refresh", "--from", project.results_file).output
    project.commit()
    assert "widths output" in project.gate("history").output
    assert not (project.root / "imported").exists()


@pytest.mark.parametrize("fault", ["1 / 0", "exit(0)", "return 5", "return CheckResult({'output': float('nan')})"])
def test_a_check_that_breaks_is_an_error_that_costs_no_other_check(with_checks, fault):
    with_checks.edit("mine.py", "def widths(build):\n", f"def widths(build):\n    {fault}\n")
    run = with_checks.gate("check", *FEW_CHECKS)
    assert run.code == 3 and [error["check"] for error in run.case("f")["errors"]] == ["widths"], run.output
    assert {statuses(run)[check] for check in ("total", "numerics", "kernels")} == {"judged"}


@pytest.mark.parametrize("text", [None, "import os; os._exit(0)", "CHECKS = {'numerics': print}", "x = ("])
def test_a_plugin_that_cannot_be_loaded_is_an_error_and_a_refresh_keeps_its_figures(with_checks, text):
    before = with_checks.baselines()
    (with_checks.root / "mine.py").unlink()
    if text:
        with_checks.write("mine.py", text)
    run = with_checks.gate("refresh", *FEW_CHECKS)
    assert run.code == 3 and "cannot be loaded" in run.results["errors"][0]["message"], run.output
    assert statuses(run)["numerics"] == "judged" and with_checks.baselines() == before


def test_a_plugin_that_leaves_the_config_is_an_error_until_a_refresh(with_checks):
    with_checks.write("compile-gate.toml", "")
    run = with_checks.gate("check", *UNTIMED)
    assert run.code == 3 and {error["check"] for error in run.case("f")["errors"]} == {"widths", "total"}
    assert with_checks.gate("refresh", *UNTIMED).code == 0
    assert not any(b"widths" in text for text in with_checks.baselines().values())


def test_a_secret_in_a_problem_is_masked(with_checks):
    with_checks.edit("mine.py", "import CheckResult", "import CheckResult, Problem")
    with_checks.edit("mine.py", "[0])})", "[0])}, [Problem('login hunter2 failed', fix='use hunter2')])")
    run = with_checks.gate("check", "--only", "widths", MY_PASSWORD="hunter2")
    assert run.code == 1 and "hunter2" not in run.output + with_checks.results_file.read_text()


def test_a_rule_or_a_flag_for_a_check_that_no_plugin_has_is_a_usage_error(with_checks):
    flag = with_checks.gate("check", "--skip", "width")
    with_checks.write("compile-gate.toml", 'plugins = ["mine"]\nrules.plugins.width.max = 4')
    rule = with_checks.gate("check")
    assert flag.code == rule.code == 2 and "'widths'" in flag.output and "rules.plugins.width:" in rule.output


@pytest.mark.slow
def test_changed_reuses_a_case_until_the_plugin_is_edited(with_checks):
    flags = (*FEW_CHECKS, "--changed")
    assert with_checks.gate("check", *flags).code == 0
    assert with_checks.gate("check", *flags).case("f")["reused"]
    with_checks.edit("mine.py", "len(build", "2 * len(build")
    assert with_checks.gate("check", *flags).failed("f") == {"widths"}


@pytest.mark.slow
def test_a_check_runs_on_a_scripts_regions_in_both_revisions(project):
    project.write("mine.py", CHECKS)
    project.write("compile-gate.toml", 'plugins = ["mine"]')
    script = "import torch\n\n@torch.compile(backend='eager')\ndef step(x): return x.repeat(1)\n\nstep(torch.ones(4))\n"
    project.write("scripts/train.py", script)
    project.commit()
    project.edit("scripts/train.py", "repeat(1)", "repeat(2)")
    run = project.gate("check", "--against", "main", *FEW_CHECKS, "--", sys.executable, "scripts/train.py")
    assert run.failed("step") == {"widths"} and statuses(run, "train")["widths"] == "not_applicable", run.output
    project.edit("mine.py", "outputs[0].mean()", "1 / 0")
    run = project.gate(
        "check", "--against", "main", "--only", "numerics,total", "--", sys.executable, "scripts/train.py"
    )
    assert run.code == 3 and statuses(run, "step")["numerics"] == "judged", run.output


@pytest.mark.slow
def test_builders_are_held_to_eager_and_one_that_raises_costs_only_its_case(project):
    project.write("engines.py", BUILDERS)
    project.write("compile-gate.toml", 'plugins = ["engines"]')
    project.suite("""
        @case(compiler=["saved", "shifted", "broken"])
        def f(ctx): return Workload(lambda x: x.sin(), [(torch.randn(4),)])
    """)
    run = project.gate("refresh", *UNTIMED)
    saved = run.case("f[compiler=saved]")
    assert saved["verdict"] == "pass" and statuses(run, saved["id"])["variations"] == "judged", run.output
    assert {"nodes", "package size", "load time"} <= {figure["name"] for figure in saved["figures"]}
    assert run.failed("f[compiler=shifted]") == {"numerics"}
    assert "no such engine" in run.case("f[compiler=broken]")["errors"][0]["message"]
    project.edit("engines.py", 'files=[file], program=program, nodes={"sin": 1}', "program=program")
    vanished = project.gate("check", *UNTIMED, "-k", "saved").case("f[compiler=saved]")
    assert {error["check"] for error in vanished["errors"]} == {"kernels", "compile_cost"}


def test_a_compiler_that_no_plugin_provides_is_a_usage_error_at_its_line(project):
    project.suite("@case(compiler='aot')\ndef f(ctx): ...")
    run = project.gate("list")
    assert run.code == 2 and "gate_s.py:5" in run.output and "'aoti'" in run.output


@pytest.mark.slow
def test_the_example_is_installed_from_outside_the_tree_and_catches_a_lost_fusion(project, tmp_path, device):
    Project(tmp_path).copy(REPOSITORY / "examples/plugin")
    site = tmp_path / "site-packages"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, tmp_path / "plugin"], check=True, capture_output=True)
    project.device = device
    project.write(
        "compile-gate.toml",
        """
        plugins = ["required_kernels"]

        [[overrides]]
        cases = "s/gated"
        plugins.required_kernels.options.patterns = ["*fused*mul*silu*"]
        """,
    )
    project.suite("""
        @case
        def gated(ctx):
            activation = nn.functional.silu
            return Workload(lambda x, y: activation(x) * y, [tuple(torch.randn(2, 64, device=ctx.device))])
    """)

    def gate(command):
        return project.gate(command, "--only", "required_kernels", PYTHONPATH=str(site))

    first = gate("refresh")
    assert first.code == 0, first.output
    project.edit("gate_s.py", "activation(x) * y", "y * activation(x)")
    assert gate("check").code == 0
    project.edit("gate_s.py", "nn.functional.silu", "torch.compiler.disable(nn.functional.silu)")
    assert "plugin_problem" in gate("check").kinds("gated", "required_kernels")
