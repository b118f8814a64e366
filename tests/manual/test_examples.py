"""Every example passes as it is, and turns red on a planted fault. And the package works once it is installed."""

import csv
import os
import subprocess
import sys

import pytest
from support import REPOSITORY, UNTIMED, Project

from compile_gate.schema.cases import pick

pytestmark = pytest.mark.slow
COMPILING = "torch.compiler.is_compiling()"
POOLING = ("examples/zoo/embedder.py", "weights.sum(1).clamp(min=1)", "weights.sum(1).max().item()")
# Pattern of the cases: the check that must fail, and the edit that makes it.
FAULTS = {
    "models/encoder*": ("graph_breaks", *POOLING),
    "models/resnet*": ("recompiles", "examples/gate_models.py", "(4, 3, 64, 64, device=ctx.device)) for _ in range(3)", "(n, 3, 64, 64, device=ctx.device)) for n in (4, 1)"),
    "models/decode*": ("state", "examples/zoo/gpt.py", "torch.stack([k, v])", f"torch.stack([k + {COMPILING}, v])"),
    "models/train_step*": ("fallback", "examples/gate_models.py", "model(tokens[:, :-1]", "model.forward(tokens[:, :-1]"),
    "robot/sample_actions": ("numerics", "examples/zoo/robot.py", "        return actions\n", f"        return actions + 0.1 * {COMPILING}\n"),
    "rl/*": ("graph_breaks", "examples/gate_rl.py", '        return {"logits"', '        print(end="")\n        return {"logits"'),
    "optimizer/*": ("fallback", "examples/gate_optimizer.py", "enable_compilation(ctx.compiled)", "enable_compilation(False)"),
    "captured/explore*": ("randomness", "examples/gate_captured.py", "torch.randn_like(action)", "(torch.ones_like(action) if ctx.compiled else torch.randn_like(action))"),
    "captured/update*": ("state", "examples/gate_captured.py", "        optimizer.step()", "        optimizer.step() if not ctx.compiled else None"),
    "captured/module*in_place]": ("state", "examples/gate_captured.py", 'inplace=writes != "copy"', 'inplace=writes != "copy" and not ctx.compiled'),
    "scorecard/eager": ("custom", "examples/gate_scorecard.py", '"train_hours": 0.0', '"train_hours": 9.0'),
    "generate/*": ("fallback", "examples/gate_generate.py", "    settings = {", "    torch._dynamo.config.disable = True\n    settings = {"),
}  # fmt: skip


def examples(root, device="cpu"):
    project = Project(root, device)
    project.copy(REPOSITORY / "examples", REPOSITORY / "pyproject.toml")
    return project


@pytest.fixture(scope="module")
def runs(tmp_path_factory, device):
    project = examples(tmp_path_factory.mktemp("examples") / "project", device)
    before = project.gate("refresh", *UNTIMED)
    for _, *edit in FAULTS.values():
        project.edit(*edit)
    return project, before, project.gate("check", *UNTIMED, *(word for pattern in FAULTS for word in ("-k", pattern)))


def test_every_example_passes(runs):
    _, before, _ = runs
    assert before.code == 0 and not before.results["errors"], before.output
    assert {case["verdict"] for case in before.results["cases"]} <= {"pass", "warn"}, before.output


@pytest.mark.parametrize("pattern", FAULTS)
def test_a_planted_fault_turns_it_red(runs, pattern):
    project, _, after = runs
    ids = pick(pattern, [case["id"] for case in after.results["cases"]])
    assert ids and all(FAULTS[pattern][0] in after.failed(each) for each in ids), after.output
    if pattern == "models/encoder*":
        assert after.findings(ids[0], "graph_breaks")[0]["location"] == project.line_of(POOLING[0], ".item()")


def test_the_report_says_where_the_wrapper_falls_back(runs, device):
    assert ("without CUDA device" in runs[1].output) == (device == "cpu")
    assert runs[1].measured("rl/policy[mode=default]")["definition"]["matmul_precision"] == "high"


def test_the_scorecard_of_a_checkpoint(tmp_path, device):
    project = examples(tmp_path / "project", device)
    save = "import torch; from zoo.robot import *; torch.save({'weights': Policy(PolicyConfig()).state_dict(), 'train_hours': 7.5}, '../a.pt')"
    subprocess.run([sys.executable, "-c", save], cwd=project.root / "examples", check=True)
    run = project.gate("refresh", "examples/gate_scorecard.py", "--param", "checkpoint=a.pt", "--csv", "card.csv")
    assert run.code == 0, run.output
    assert run.measured("scorecard/compiled")["graph_breaks"] == []
    for row in csv.DictReader((project.root / "card.csv").read_text().splitlines()):
        assert (row["output"], row["finite"], row["own training (h)"]) == (
            "output['actions']: float32[16, 8]",
            "yes",
            "7.5",
        )
        assert float(row["own checkpoint size (bytes)"]) == (project.root / "a.pt").stat().st_size
        assert sum(float(value) for name, value in row.items() if "share" in name) == pytest.approx(1)
        assert float(row["stage denoising (us)"]) == pytest.approx(4 * float(row["stage denoising, per step (us)"]))
        assert float(row["items/s"]) == pytest.approx(16 * float(row["calls/s"]))
        patches, actions = 2 * 16 * 64 * 768, 2 * 16 * 8 * 64 + 2 * 16 * 64 * 8
        block = {tokens: 2 * tokens * 12 * 64 * 64 + 4 * tokens * tokens * 64 for tokens in (32, 48)}
        assert float(row["GFLOPs"]) * 1e9 == pytest.approx(patches + block[32] + 4 * (block[48] + actions))


@pytest.mark.weekly
def test_a_pretrained_model_by_name(tmp_path):
    project = examples(tmp_path / "project")
    arguments = ("-k", "encoder[mode=default]", "--param", "text_model=sentence-transformers/all-MiniLM-L6-v2")
    refreshed = project.gate("refresh", "examples/gate_models.py", *arguments, *UNTIMED)
    assert refreshed.code == 0, refreshed.output
    assert project.gate("check", "examples/gate_models.py", *arguments, *UNTIMED).code == 0
    project.edit(*POOLING)
    assert project.gate("check", "examples/gate_models.py", *arguments, *UNTIMED, "--markdown", "c.md").code == 1
    assert "`{file}:{line}`".format(**project.line_of(POOLING[0], ".item()")) in (project.root / "c.md").read_text()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(tmp_path, source):
    copy = Project(tmp_path / "source")
    copy.copy(*(REPOSITORY / name for name in ("src", "pyproject.toml", "README.md", "LICENSE", ".gitignore")))
    copy.commit()
    target = f"git+{copy.root.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "-o", tmp_path / "dist", copy.root], check=True, capture_output=True
        )
        (target,) = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "installed"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, target], check=True)
    project, environment = Project(tmp_path / "project"), os.environ | {"PYTHONPATH": str(site)}

    def gate(*words):
        return subprocess.run([site / "bin/compile-gate", *words], cwd=project.root, env=environment).returncode

    assert gate("init") == 0
    project.edit(
        "gate_model.py",
        "    model =",
        f"    assert Call.__init__.__code__.co_filename.startswith({str(site)!r})\n    model =",
    )
    assert (
        gate("refresh", "--device=cpu", *UNTIMED)
        == gate("check", "--device=cpu", *UNTIMED, "--html=a", "--markdown=b")
        == 0
    )
    assert (site / "compile_gate/py.typed").exists()
