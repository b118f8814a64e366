"""A wrong value is traced to its line and its stage, and never to a guess."""

import subprocess
import sys

import pytest
from support import Project

from compile_gate.engine.locating.narrowing import narrowed


def smallest(lines, needed, **options):
    """The fault shows in any span that holds all of the `needed` lines."""
    options = {"from_the_end": False, "likely": False} | options
    spans = list(narrowed(lines, lambda span: any(set(each) <= set(range(*span)) for each in needed), **options))
    return spans[-1] if spans else None


@pytest.mark.parametrize("likely", [False, True])
@pytest.mark.parametrize("lines", [1, 2, 3, 7, 24])
def test_the_smallest_span_is_found_wherever_the_cuts_fall(lines, likely):
    assert smallest(lines, [], likely=likely) is None
    for first in range(lines):
        for last in range(first, lines):
            assert smallest(lines, [(first, last)], likely=likely) == (first, last + 1)


def test_of_two_faults_a_forward_meets_the_earlier_and_a_backward_the_later():
    assert (smallest(9, [(2,), (7,)]), smallest(9, [(2,), (7,)], from_the_end=True)) == ((2, 3), (7, 8))


SUITE = """
from torch.compiler import is_compiling
from torch._dynamo.backends.common import aot_autograd

class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.a, self.b, self.norm = fault, nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        if is_compiling():  # harmless
            x = (x * 3) / 3
        h = self.a(x)
        if is_compiling() and self.fault == "scaled":
            h = h * 1.1  # scaled
        if is_compiling() and self.fault == "detached":
            h = h.detach()  # detached
        h = h.tanh() if self.fault in ("forward", "backward", "fused") else h.sin()  # forward backward
        h = h.exp() * self.b(x)
        if is_compiling() and self.fault == "statistics":
            h = h * 2  # statistics
        if self.fault == "split":
            torch._dynamo.graph_break()
            h = h.tanh()  # split
        return self.norm(h) + x

def backend(fault):
    aten = torch.ops.aten

    def spoil(module, _):
        targets = {node.target for node in module.graph.nodes}
        for node in module.graph.nodes:
            if node.target is aten.tanh.default and fault != "backward" and (fault != "fused" or aten.exp.default in targets):
                node.target = aten.sigmoid.default
            elif node.target is aten.tanh_backward.default and fault == "backward":
                node.target = aten.sigmoid_backward.default
        module.recompile()
        return module

    return aot_autograd(fw_compiler=spoil)

@case(params={"fault": ["none", "scaled", "detached", "statistics", "forward", "backward", "split", "fused"]})
def f(ctx, fault):
    model = nn.Sequential(Block("none"), Block(fault), Block("none")).to(ctx.device)
    calls = [(torch.randn(16, 8, device=ctx.device),)]
    return Workload(torch.compile(model, backend=backend(fault)), calls, grad=True, self_compiled=True, state=[model])

@case(backend="aot_eager")
def redrawn(ctx):
    torch._functorch.config.activation_memory_budget = 0.0
    layer = nn.Linear(16, 16, device=ctx.device)

    def forward(x):
        y = layer(x)
        return nn.functional.dropout(y, 0.5)  # redrawn

    return Workload(forward, [(torch.randn(8, 16, device=ctx.device),)], grad=True)
"""


@pytest.fixture(scope="module")
def traced(tmp_path_factory, device):
    project = Project(tmp_path_factory.mktemp("locating") / "project", device)
    project.suite(SUITE)
    return project, project.gate("check", "--only", "numerics,gradients,state", "--artifacts", "kept")


def finding_of(run, name):
    (finding,) = [each for each in run.findings(name) if each["origin"]]
    return finding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "mark", "stage", "check"),
    [
        ("scaled", "# scaled", "tracing", "numerics"),
        ("detached", "# detached", "tracing", "gradients"),
        ("statistics", "# statistics", "tracing", None),
        ("forward", "# forward backward", "the backend", "numerics"),
        ("backward", "# forward backward", "the backend", "gradients"),
        ("split", "# split", "the backend", "numerics"),
    ],
)
def test_the_module_the_line_and_the_stage_are_named(traced, fault, mark, stage, check):
    project, run = traced
    finding = finding_of(run, f"f[fault={fault}]")
    assert finding["location"] == project.line_of("gate_s.py", mark), run.output
    assert finding["origin"]["stage"] == stage and finding["check"] == (check or finding["check"])
    assert [source["module"] for source in finding["origin"]["sources"]] == ["1 (Block)"]


@pytest.mark.slow
def test_a_fault_that_needs_two_lines_gets_both_and_no_location_of_its_own(traced):
    _, run = traced
    finding = finding_of(run, "f[fault=fused]")
    assert [source["code"][:10] for source in finding["origin"]["sources"]][::2] == ["h = h.tanh"]
    assert finding["location"] == run.case("f[fault=fused]")["location"]


@pytest.mark.slow
def test_a_harmless_branch_passes_and_costs_no_search(traced):
    case = traced[1].case("f[fault=none]")
    assert case["verdict"] == "pass" and "locating" not in case["seconds"]


@pytest.mark.slow
def test_a_fault_of_torchs_own_leaves_a_script_that_shows_it_without_the_gate(traced):
    project, run = traced
    if run.case("redrawn")["verdict"] != "fail":
        assert not run.measured("redrawn")["environment"]["torch"].startswith("2.13.")
        pytest.xfail("this version of torch does not have the bug")
    finding = finding_of(run, "redrawn")
    assert (
        finding["location"] == project.line_of("gate_s.py", "# redrawn") and finding["origin"]["stage"] == "AOTAutograd"
    )
    script = project.root / "kept" / run.case("redrawn")["artifacts"] / finding["origin"]["script"]
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "compile_gate" not in script.read_text() and "The compiled result differs" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("timeout", "said"), [("1us", True), ("0s", False)])
def test_the_search_is_bounded_and_can_be_switched_off(project, timeout, said):
    project.write("compile-gate.toml", f'locate_timeout = "{timeout}"')
    project.suite(SUITE)
    run = project.gate("check", "-k", "fault=scaled", "--only", "numerics")
    (finding,) = run.findings("f[fault=scaled]", "numerics")
    assert run.code == 1 and not finding["origin"] and ("`locate_timeout` ran out" in run.output) == said
