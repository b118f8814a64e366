"""A warm compile cache never changes a verdict, and neither does switching it off."""

import importlib.metadata
import shutil

import pytest
from support import TESTS, Project, before_and_after

pytestmark = pytest.mark.slow
PLUGS = ["option", "pattern", "own_lowering", "swapped_lowering", "own_decomposition", "patched_pass", "backend"]


@pytest.fixture(scope="module")
def plugged(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("plugs") / "project")
    project.copy(TESTS / "scripts" / "plugs.py")
    values = ", ".join(f"{name} = '^{name}=(.+)'" for name in [*PLUGS, "nothing"])
    project.write(
        "compile-gate.toml", f'[[commands]]\nname = "plugs"\nrun = ["python", "plugs.py"]\nvalues = {{{values}}}'
    )
    before, after = before_and_after(project, "--only", "numerics")
    assert before.code == 0, before.output
    return project, after


@pytest.mark.parametrize("plug", PLUGS)
def test_a_fault_in_code_that_is_plugged_into_inductor_is_found(plugged, plug):
    _, after = plugged
    assert any(f"`{plug}`" in mismatch["where"] for mismatch in after.measured("plugs")["mismatches"]), after.output


def test_only_a_graph_without_such_code_comes_from_the_cache(plugged):
    project, _ = plugged
    # Swapping torch's own lowerings gives a key that repeats, so an earlier run of the tests may have cached that graph.
    assert {file.stem for file in project.root.glob("*.cached")} - {"swapped_lowering"} == {"nothing"}


def test_graphs_are_cached_if_pip_installed_a_dependency_of_torch_into_a_plain_folder(project, tmp_path):
    for file in importlib.metadata.files("typing_extensions"):
        (tmp_path / "target" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.locate(), tmp_path / "target" / file)
    project.suite(
        """
        import pathlib, typing_extensions

        @case
        def one(ctx):
            assert "target" in typing_extensions.__file__
            compiled = torch.compile(lambda x: x.sin().cos())
            counters = torch._dynamo.utils.counters

            def step(x):
                hits = counters["inductor"]["fxgraph_cache_hit"]
                output = compiled(x)
                if counters["inductor"]["fxgraph_cache_hit"] > hits:
                    pathlib.Path("cached").touch()
                return output

            return Workload(step, [(torch.ones(8),)], self_compiled=True)
        """
    )
    for command in ("refresh", "check"):
        run = project.gate(command, "--only", "graph_breaks", PYTHONPATH=str(tmp_path / "target"))
        assert run.code == 0, run.output
    assert (project.root / "cached").exists()
    assert "typing_extensions" in run.measured("one")["environment"]["packages"]


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("settings") / "project")
    project.write("model.py", "def f(x):\n    y = x.sin()\n    print(end='')\n    return (y @ y).cos()")
    project.suite(
        """
        import model

        @case
        def cached(ctx):
            return Workload(model.f, [(torch.ones(8, 8),)])

        @case
        def caches_off(ctx):
            torch.compiler.config.force_disable_caches = True
            return Workload(model.f, [(torch.ones(8, 8),)])

        @case
        def precompiled_in_factory(ctx):
            torch._dynamo.config.caching_precompile = True
            return Workload(model.f, [(torch.ones(8, 8),)])
        """
    )
    project.suite(
        """
        import model
        torch._dynamo.config.caching_precompile = True
        compiled = torch.compile(model.f)

        @case
        def precompiled_on_import(ctx):
            return Workload(compiled, [(torch.ones(8, 8),)], self_compiled=True)
        """,
        "gate_t.py",
    )
    project.write(
        "train.py",
        """
        import torch, model
        torch._dynamo.config.caching_precompile = True
        torch.compile(model.f)(torch.ones(8, 8))
        torch.compiler.save_cache_artifacts()
        """,
    )
    project.write("compile-gate.toml", '[[commands]]\nname = "precompiled_script"\nrun = ["python", "train.py"]')
    return before_and_after(project, "--only", "fallback,graph_breaks,kernels")


def test_generated_kernels_are_counted_with_caches_off(two_runs):
    first, _ = two_runs
    cached, off = (first.measured(name)["kernels"]["families"] for name in ("cached", "caches_off"))
    assert off == cached and any(name.startswith("cpp_") for name in off)


@pytest.mark.parametrize("name", ["precompiled_in_factory", "precompiled_on_import", "precompiled_script"])
def test_precompile_is_observed_in_the_second_run_as_in_the_first(two_runs, name):
    for run in two_runs:
        assert run.case(name)["verdict"] == "pass" and len(run.measured(name)["graph_breaks"]) == 1, run.output
