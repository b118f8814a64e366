"""A script's regions get variations too, and the script then goes on as if they had not run."""

import pytest
from support import Project

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys
import torch
from torch import nn

AFTER = os.environ["SIDE"] == "after"
DEVICE = sys.argv[1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(self.linear(x)).tanh()


def total(x):
    if AFTER and torch.compiler.is_compiling():
        x = x * (torch.arange(len(x), device=x.device) < 40)[:, None]  # loses rows
    return x.sum(0)


def last(x):
    return x.sin()


torch.manual_seed(0)
net, x = Net().to(DEVICE), torch.randn(16, 8, device=DEVICE)
compiled = torch.compile(net, backend="aot_eager", dynamic=True)
# The replay pauses at a later call, when the first call's graph still waits for its backward.
sum(compiled(x * scale).square().sum() for scale in (1, 2, 3)).backward()
course = [net.training, *(tensor.sum().item() for tensor in net.state_dict().values()), torch.rand(1).item()]
with open(os.environ["COURSES"], "a") as file:
    print(course, net.linear.weight.grad.sum().item(), file=file)
torch.compile(total, backend="aot_eager", dynamic=True)(x)
torch.compile(last, backend="aot_eager")(x)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory, device):
    project = Project(tmp_path_factory.mktemp("regions") / "project", device)
    courses = project.root.parent / "courses"
    project.write("train.py", SCRIPT.replace('os.environ["COURSES"]', repr(str(courses))))
    project.write("compile-gate.toml", f'[[commands]]\nname = "train"\nrun = ["python", "train.py", "{device}"]')
    before = project.gate("refresh", "--only", "numerics,gradients,state,variations", SIDE="before")
    of_before = courses.read_text().splitlines()
    after = project.gate("check", "--only", "numerics,gradients,state,variations", SIDE="after")
    return project, before, after, of_before


def test_correct_regions_pass_on_variations_that_ran_compiled(runs):
    _, before, after, _ = runs
    assert before.results["verdict"] == "pass", before.output
    for name in ("Net", "last"):
        assert after.case(name)["verdict"] == "pass", after.output
        assert after.measured(name)["variation_results"]["ran_compiled"]


def test_the_script_runs_twice_and_takes_the_same_course_after_the_variations(runs):
    listing, replay = runs[3]
    assert replay == listing


def test_a_wrong_size_fails_at_its_line(runs):
    project, _, after, _ = runs
    (finding,) = after.findings("total")
    assert (finding["kind"], finding["subject"]) == ("wrong_variation", "size of args[0], dim 0"), after.output
    assert finding["location"] == project.line_of("train.py", "loses rows"), after.output
