"""What is recorded of the Python and the system in which a command runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compile_gate.system.platforms import max_rss_bytes


@pytest.mark.slow
def test_versions_are_those_of_the_commands_own_python(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (site / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    for module, name in (("rich", "rich"), ("mylib", "my-library")):
        (site / f"{module}.py").touch()
        (info := site / f"{name.replace('-', '_')}-0.0.7.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.0.7\n")
        (info / "top_level.txt").write_text(module)
    project.write("model.py", "import rich\ndef f(x):\n    return x + 1")
    project.write(
        "train.py", "import mylib\nimport model, torch\ntorch.compile(model.f, backend='eager')(torch.ones(1))"
    )
    project.write(
        "compile-gate.toml", f'[[commands]]\nname = "train"\nrun = ["{tmp_path}/venv/bin/python", "train.py"]'
    )
    run = project.gate("refresh", "--only", "graph_breaks")
    assert run.measured("train")["environment"]["packages"] == {"my-library": "0.0.7", "rich": "0.0.7"}, run.output


@pytest.mark.parametrize(("platform", "expected"), [("darwin", 2048), ("linux", 2 * 2**20)])
def test_the_peak_resident_size_is_in_bytes_on_every_system(monkeypatch, platform, expected):
    monkeypatch.setattr(sys, "platform", platform)
    assert max_rss_bytes(2048) == expected
