"""The eager side runs no compiled code, whatever the user's code does; or else the gate says so."""

import subprocess
import sys

import pytest
from support import Project

pytestmark = pytest.mark.slow
STANCES = """
import torch
from torch.compiler import set_stance

def doubling(graph, inputs):
    return lambda *args: [2 * output for output in graph(*args)]

wrong = torch.compile(lambda x: x.sin(), backend=doubling)
right = torch.compile(lambda x: x.cos(), backend="eager")

def function(x):
    set_stance("default")
    return wrong(x)

def context(x):
    with set_stance("default"):
        return wrong(x)

@set_stance("default")
def decorator(x):
    return wrong(x)

def strict(x):
    right(x)
    with set_stance("fail_on_recompile"):
        return right(x)

if __name__ == "__main__":
    for way in (strict, context, decorator, function):
        print(f"{way.__name__}={way(torch.ones(4)).sum().item()}")
"""
UNDOING = ["function", "context", "decorator"]


@pytest.fixture(scope="module")
def stances(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("stances") / "project")
    project.write("stances.py", STANCES)
    project.suite(
        """
        import stances

        @case(params={"way": ["function", "context", "decorator", "strict"]})
        def workload(ctx, way):
            return Workload(getattr(stances, way), [(torch.ones(4),)], self_compiled=True)

        @case
        def factory(ctx):
            torch.compiler.set_stance("default")
            return Workload(stances.wrong, [(torch.ones(4),)], self_compiled=True)
        """
    )
    values = ", ".join(f"{way} = '{way}=(.+)'" for way in [*UNDOING, "strict"])
    project.write(
        "compile-gate.toml", f'[[commands]]\nname = "script"\nrun = ["python", "stances.py"]\nvalues = {{{values}}}'
    )
    return project.gate("refresh", "--only", "numerics")


def test_a_scripts_own_stance_neither_hides_a_fault_nor_ends_the_eager_run(stances):
    wrong = {mismatch["where"].split("`")[1] for mismatch in stances.measured("script")["mismatches"]}
    assert wrong == set(UNDOING), stances.output


@pytest.mark.parametrize("name", ["factory", *(f"workload[way={way}]" for way in UNDOING)])
def test_a_suites_own_stance_hides_no_fault(stances, name):
    assert stances.failed(name) == {"numerics"}, stances.output


def test_a_suite_may_forbid_recompiles(stances):
    assert stances.case("workload[way=strict]")["verdict"] == "pass", stances.output


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("packaged") / "project")
    project.write(
        "build.py",
        """
        import torch
        program = torch.export.export(torch.nn.ReLU(), (torch.ones(4),))
        torch._inductor.aoti_compile_and_package(program, package_path="m.pt2")
        """,
    )
    subprocess.run([sys.executable, "build.py"], cwd=project.root, check=True)
    project.write(
        "serve.py",
        """
        import torch._inductor.codecache
        print(f"sum={torch._inductor.aoti_load_package('m.pt2')(torch.ones(4)).sum().item()}")
        """,
    )
    project.suite(
        """
        import torch._inductor.codecache

        @case(params={"way": ["package", "loader"]})
        def always_loads(ctx, way):
            model = torch._inductor.aoti_load_package("m.pt2")
            run = model if way == "package" else lambda x: model.loader.run([x])
            return Workload(run, [(torch.ones(4),)], self_compiled=True)
        """
    )
    project.write(
        "compile-gate.toml", '[[commands]]\nname = "serve"\nrun = ["python", "serve.py"]\nvalues = {sum = "sum=(.+)"}'
    )
    return project.gate("refresh", "--only", "numerics,outputs")


def statuses(run, name):
    return {account["check"]: account["status"] for account in run.case(name)["checks"]}


@pytest.mark.parametrize("name", ["serve", "always_loads[way=package]", "always_loads[way=loader]"])
def test_a_package_is_not_compared_with_itself(packaged, name):
    assert statuses(packaged, name)["numerics"] == "not_measured", packaged.output


def test_what_a_scripts_package_computes_is_still_held_to_the_baseline(packaged):
    assert statuses(packaged, "serve")["outputs"] == "judged", packaged.output
