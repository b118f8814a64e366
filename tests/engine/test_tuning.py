"""`explain --tune` tries each way for real, ranks only those that are right, and prints the line to write."""

import json

import pytest
from support import Project

SUITE = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).relu()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.add_module("long" * 60, nn.ModuleList(Block() for _ in range(2)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

def wrong_if_dynamic(graph, inputs):
    shift = any(isinstance(value, torch.SymInt) for value in inputs)
    return lambda *args: [output + shift for output in graph(*args)]

@case(backend=wrong_if_dynamic)
def compiles_itself(ctx):
    model = Net()
    if ctx.compiled:
        model.compile(**ctx.compile_kwargs)
    return Workload(model, [Call(torch.randn(2, 4))], self_compiled=True)

early = torch.compile(lambda x: x.sin(), backend="eager")

@case
def compiled_on_import(ctx):
    return Workload(early, [Call(torch.randn(2))], self_compiled=True)
"""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("tuning") / "project")
    project.suite(SUITE)
    run = project.gate(
        "explain", "--tune", "--device=cpu", "--only=fallback", "--budget=60min", "--json=out.json", "--html=out.html"
    )
    assert run.code == 0, run.output
    cases = json.loads((project.root / "out.json").read_text())["cases"]
    return project, {case["id"]: case["tuning"] for case in cases}


def test_the_right_ways_are_ranked_with_eager(tuned):
    ranked = tuned[1]["s/compiles_itself"]["ranked"]
    by_blocks = {way["settings"] and way["settings"]["blocks"]: way for way in ranked}
    assert len(ranked) == 3 and by_blocks[True]["block_lists"] == ["layers", "long" * 60]
    assert (
        all(way["peak_bytes"] for way in ranked) and by_blocks[False]["compile_s"] > 0 == by_blocks[None]["compile_s"]
    )


def test_a_way_that_gives_wrong_values_is_not_ranked(tuned):
    (dynamic,) = [way for way in tuned[1]["s/compiles_itself"]["unranked"] if way["settings"]["dynamic"]]
    assert "differs" in dynamic["reason"]


def test_settings_that_cannot_be_changed_are_not_ranked_as_if_they_were(tuned):
    tuning = tuned[1]["s/compiled_on_import"]
    assert tuning["problem"] and not tuning["ranked"]


def test_the_page_plots_each_ranked_way(tuned):
    assert (tuned[0].root / "out.html").read_text().count("<circle") == 3


@pytest.mark.parametrize(
    "arguments", [("--budget", "1min"), ("--tune", "--budget", "0"), ("--tune", "--", "python", "a.py")]
)
def test_wrong_usage(project, arguments):
    run = project.gate("explain", *arguments)
    assert run.code == 2 and ("--budget" in run.output or "--tune" in run.output)
