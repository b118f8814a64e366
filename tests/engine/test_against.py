"""`--against` and `--base`: another revision beside the working tree."""

import os

import pytest
from support import UNTIMED, Project

SUITE = """
from shop.model import pool
import mapped

@case(backend="aot_eager")
def pooling(ctx):
    return Workload(pool, [(torch.randn(4, 8),)], metrics={"shop": pool.__defaults__[0], "mapped": mapped.VERSION})
"""
# What `pip install -e` leaves in site-packages: a path for one package, and an import hook for another.
EDITABLE = """
import importlib.util, sys
sys.path.append({root!r} + "/lib")
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "mapped":
            return importlib.util.spec_from_file_location(name, {root!r} + "/hooked/mapped.py")
sys.meta_path.append(Finder)
"""


@pytest.fixture
def shop(project, tmp_path):
    project.write("lib/shop/__init__.py", "")
    project.write("lib/shop/model.py", "def pool(x, version=1):\n    return x.sum(0) / x.abs().max()\n")
    project.write("hooked/mapped.py", "VERSION = 1\n")
    project.write("requirements.txt", "torch\n")
    project.write(".gitignore", "*.ckpt\n")
    project.write("weights.ckpt", "")
    project.suite("open('weights.ckpt').close()" + SUITE)
    project.commit()
    Project(tmp_path / "site").write("sitecustomize.py", EDITABLE.format(root=str(project.root)))
    project.installed = {"PYTHONPATH": f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}"}
    return project


def test_each_revision_runs_its_own_code_and_git_is_left_alone(shop):
    shop.write("hooked/mapped.py", "VERSION = 0\n")
    shop.git("stash")
    shop.write("hooked/mapped.py", "VERSION = 3\n")
    shop.git("add", "-A")
    shop.edit("lib/shop/model.py", "1):\n    return x.sum(0) / x.abs().max()", "2):\n    return x / x.max().item()")
    shop.write("requirements.txt", "torch\nnumpy\n")
    shop.write(
        "compile-gate.toml", '[rules]\nmemory = { tolerance = "90%" }\nlatency = { processes = 2, severity = "warn" }'
    )
    shop.suite("@case(eager_only=True)\ndef added(ctx): return Workload(torch.ones, [(2,)])", "gate_new.py")

    def state():
        return {path: path.read_bytes() for path in shop.root.rglob("*") if path.is_file()}

    before = state()
    run = shop.gate("check", "--against", "HEAD", **shop.installed)
    assert state() == before
    figures = {each["name"]: (each["baseline"], each["now"]) for each in run.case("pooling")["figures"]}
    assert (figures["`shop`"], figures["`mapped`"]) == ((1, 2), (1, 3))
    assert run.findings("pooling", "graph_breaks")[0]["location"] == {"file": "lib/shop/model.py", "line": 2}
    assert len(run.measured("pooling")["timing"]["base_ratios"]) >= 2
    assert run.failed("added") == {"baseline"}
    assert "Dependency files changed (`requirements.txt`)" in run.output
    assert {each["what"] for each in run.results["loosened"]} >= {"rule memory.tolerance", "rule latency.severity"}


def test_an_accepted_change_is_judged_against_its_baseline_and_shown_to_the_reviewer(shop):
    assert shop.gate("refresh", *UNTIMED, **shop.installed).code == 0
    shop.commit()
    shop.edit("lib/shop/model.py", "max()", "max().item()")
    assert shop.gate("check", *UNTIMED, "--against", "HEAD", **shop.installed).code == 1
    assert shop.gate("refresh", "--from", shop.results_file).code == 0
    run = shop.gate("check", *UNTIMED, "--against", "HEAD", **shop.installed)
    assert run.code == 0 and "graph breaks: 0 → 1" in run.output


def test_code_that_escapes_the_redirect_is_caught(shop):
    path = str(shop.root / "hooked/mapped.py")
    shop.edit(
        "gate_s.py",
        "import mapped",
        f"import importlib.util as u, sys\nspec = u.spec_from_file_location('mapped', {path!r})\n"
        "sys.modules['mapped'] = mapped = u.module_from_spec(spec)\nspec.loader.exec_module(mapped)",
    )
    shop.commit()
    run = shop.gate("check", *UNTIMED, "--against", "HEAD", **shop.installed)
    assert run.code == 3 and "imported `mapped` from the working tree" in run.output


def test_a_shallow_clone_is_told_what_to_fetch(shop, tmp_path):
    shop.commit()
    shop.git("clone", "-q", "--depth=1", shop.root.as_uri(), tmp_path / "shallow")
    run = Project(tmp_path / "shallow").gate("check", "--against", "HEAD~1")
    assert run.code == 2 and "shallow clone" in run.output and "fetch-depth" in run.output


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_suspicion_brings_in_the_base_revision(project, exclusive):
    """The worker's clock is replaced by one that each call moves on, so that no real time is involved."""
    project.write("compile-gate.toml", "[rules]\nlatency = { processes = 3 }")
    project.suite(
        f"""
        COST = 1

        @case(eager_only=True, exclusive={exclusive})
        def f(ctx):
            from compile_gate.worker.probes import timing
            now = [0]
            timing._HostClock.mark = lambda self: now[0]
            def call():
                now[0] += 10**6 * COST * int(os.environ["MACHINE"])
            return Workload(call, [()])
        """
    )
    assert project.gate("refresh", MACHINE="1").code == 0
    project.commit()
    innocent = project.gate("check", "--base", "HEAD", MACHINE="3")
    assert innocent.code == 0 and "Drift on the base" in innocent.output, innocent.output
    project.edit("gate_s.py", "COST = 1", "COST = 2")
    guilty = project.gate("check", "--base", "HEAD", MACHINE="3")
    assert guilty.code == 1 and "(+100%), timed beside the base revision" in guilty.output, guilty.output


def test_outputs_are_compared_between_the_revisions(project):
    project.suite("""
        @case(backend="aot_eager", params={"scale": [1.0, 2.0]})
        def f(ctx, scale):
            return Workload(lambda x: x.sin() * scale**1, [(torch.randn(8, 8),)])
    """)
    project.commit()
    project.edit("gate_s.py", "scale**1", "scale**2")
    run = project.gate("check", "--against", "HEAD", *UNTIMED)
    assert run.case("f[scale=1.0]")["verdict"] == "pass", run.output
    assert run.kinds("f[scale=2.0]", "outputs", "warn") == ["outputs_changed"]
