"""The pytest plugin, and the assertions for ordinary tests."""

import collections
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from support import UNTIMED
from torch import nn

from compile_gate import Call, Workload
from compile_gate.testing import assert_matches_eager, assert_no_graph_breaks, assert_no_recompiles

X = [Call(torch.randn(4, 8))]
FLAGS = ("--compile-gate", "--compile-gate-device=cpu", "--compile-gate-skip=latency,speedup")
QUICK = {"backend": "aot_eager"}


def run_pytest(project, *arguments, **env):
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=project.root, env=os.environ | env, capture_output=True, text=True)


def test_without_the_flag_the_plugin_does_nothing(project):
    project.suite("raise SystemExit")
    project.write("test_a.py", "import sys\ndef test(): assert not {'torch', 'pydantic', 'typer'} & set(sys.modules)")
    assert "1 passed" in run_pytest(project).stdout


@pytest.mark.parametrize("processes", ["0", "2"], ids=["plain", "xdist"])
@pytest.mark.slow
def test_with_the_flag_each_case_is_a_test_with_the_gates_verdict(project, processes):
    project.suite(
        """
        @case(params={"outcome": ["pass", "fail", "skip", "error"]}, backend="aot_eager")
        def f(ctx, outcome):
            changed = os.path.exists("changed")
            if outcome == "skip":
                ctx.skip("not today")
            assert not (changed and outcome == "error")
            return Workload(lambda x: x * (x.sum().item() if changed and outcome == "fail" else 2), [(torch.ones(2),)])
        """
    )
    assert project.gate("refresh", *UNTIMED).code == 0
    project.write("changed", "")
    done = run_pytest(project, *FLAGS, "-n", processes, "--junit-xml=tests.xml")
    tests = ElementTree.parse(project.root / "tests.xml").iter("testcase")
    verdicts = {test.get("name").removeprefix("f[outcome=")[:-1]: [child.tag for child in test] for test in tests}
    assert verdicts == {"pass": [], "fail": ["failure"], "skip": ["skipped"], "error": ["error"]}, done.stdout
    assert done.returncode == 1 and "New graph break" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("versions", "with_the_flag"),
    [(["pytest==6.2.5"], "needs pytest 7 or later"), (["pytest==7.0.1", "pluggy==1.0.0"], "2 passed")],
)
def test_an_old_pytest_is_never_broken(project, tmp_path, versions, with_the_flag):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "old", *versions], check=True)
    project.write("test_a.py", "def test(): assert 1")
    project.suite("@case(eager_only=True)\ndef f(ctx): return Workload(torch.sin, [(torch.ones(2),)])")
    env = {
        "PYTHONPATH": str(tmp_path / "old"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "compile_gate.pytest_plugin",
    }
    assert "1 passed" in run_pytest(project, **env).stdout
    done = run_pytest(project, "--compile-gate", "--compile-gate-device=cpu", "--compile-gate-only=numerics", **env)
    assert with_the_flag in done.stdout + done.stderr


def test_no_graph_breaks():
    def broken(x):
        return x.sin() * x.sum().item()

    assert_no_graph_breaks(lambda x: x.sin(), X, **QUICK)
    for _ in range(2):  # the second time, too, when Dynamo has seen the function before
        with pytest.raises(AssertionError, match=r"item.*test_in_pytest.py:\d+"):
            assert_no_graph_breaks(broken, X, **QUICK)


def test_no_recompiles():
    calls = [(torch.ones(2),), (torch.ones(3),)]
    assert_no_recompiles(lambda x: x.sin(), calls, dynamic=True, **QUICK)
    with pytest.raises(AssertionError, match="dimension 0 of `x` went from 2 to 3"):
        assert_no_recompiles(lambda x: x.sin(), calls, **QUICK)


def test_nothing_compiled_is_no_pass():
    with pytest.raises(AssertionError, match="No compiled graph ran"):
        assert_no_graph_breaks(Workload(torch.sin, X, self_compiled=True))


def test_matches_eager():
    def off(x):
        return x + 0.01 * torch.compiler.is_compiling()

    assert_matches_eager(off, X, atol=0.1, **QUICK)
    assert_matches_eager(lambda x: (x * x + 1).sqrt() - x.abs(), [(torch.randn(16, 16).bfloat16() * 4,)])
    with pytest.raises(AssertionError, match="`output` of call 1 differs"):
        assert_matches_eager(off, X, **QUICK)


def test_nothing_compared_is_no_pass():
    with pytest.raises(AssertionError, match="`compare` picks nothing"):
        assert_matches_eager(Workload(lambda x: x.sin(), X, compare=lambda output: None), **QUICK)


def test_an_exception_of_the_workload_reaches_the_test_as_it_is():
    with pytest.raises(ZeroDivisionError):
        assert_matches_eager(lambda x: 1 / 0, X, **QUICK)


def test_a_queue_is_left_as_it_was():
    waiting = collections.deque([1.0, 2.0])
    inner = torch.compile(lambda x, scale: x * scale, **QUICK)
    assert_matches_eager(Workload(lambda x: inner(x, waiting.popleft()), X, self_compiled=True))
    assert list(waiting) == [1.0, 2.0]


def test_the_workload_and_torch_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()

    def state():
        compiler = torch._dynamo.output_graph.OutputGraph.call_user_compiler
        return repr(model.state_dict()), len(optimizer.state), torch.get_rng_state().tolist(), compiler

    before = state()
    assert_matches_eager(Workload(step, X, grad=True, state=[model, optimizer]), **QUICK)
    assert state() == before


@pytest.mark.cuda
def test_matches_eager_under_cuda_graphs():
    calls = [(torch.randn(4, 8, device="cuda"),)]
    assert_matches_eager(nn.Linear(8, 8).cuda(), calls, mode="reduce-overhead")
    with pytest.raises(AssertionError, match="differs"):
        assert_matches_eager(lambda x: x + torch.compiler.is_compiling(), calls, mode="reduce-overhead")
