"""`host_work`, and the hashes that tell one program from another."""

import dataclasses
import re

import pytest
from made import judge, measurement
from support import UNTIMED, Project, before_and_after

from compile_gate.schema.measurement import CompileCost, HostWork, Kernels

SUITE = """
import concurrent.futures, queue, threading

AFTER = os.environ["SIDE"] == "after"
quick = case(backend="aot_eager")

def prepare(count=2000):
    for key in range(count if AFTER else 1):
        str(key).upper()  # the added work

def around(ctx, before, grad=False):
    compiled = torch.compile(lambda x: x.sin(), **ctx.compile_kwargs)
    return Workload(lambda x: compiled(before(x)), [(torch.ones(4, device=ctx.device, requires_grad=grad),)], self_compiled=True, grad=grad)

@quick
def in_the_call(ctx):
    return around(ctx, lambda x: prepare() or x)

@quick
def in_a_pool(ctx):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    return around(ctx, lambda x: pool.submit(prepare).result() or x)

@quick
def in_a_new_thread(ctx):
    def before(x):
        (thread := threading.Thread(target=prepare)).start()
        return thread.join() or x
    return around(ctx, before)

@quick
def behind_a_queue(ctx):
    asked, done = queue.Queue(), queue.Queue()
    def serve():
        while asked.get():
            done.put(prepare())
    threading.Thread(target=serve, daemon=True).start()
    return around(ctx, lambda x: asked.put(True) or done.get() or x)

class Marked(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: prepare() or gradient)

@quick
def in_the_backward(ctx):
    return around(ctx, Marked.apply, grad=True)

@quick
def in_a_library(ctx):
    import copy
    config = {str(key): [key] for key in range(200)}
    return around(ctx, lambda x: (copy.deepcopy(config) if AFTER else config) and x)  # the added copy

@quick
def moved_into_modules(ctx):
    wrapped = nn.Sequential(*(nn.Sequential(nn.Identity()) for _ in range(3)))
    return around(ctx, wrapped if AFTER else lambda x: x)

@quick
def traced_away(ctx):
    return Workload(lambda x: prepare(50) or x.sin(), [(torch.ones(4, device=ctx.device),)])

@case(backend=lambda graph, _: torch.fx.Interpreter(graph).run)
def longer_interpreted_graph(ctx):
    def waves(x):
        for _ in range(40 if AFTER else 1):
            x = x.sin()
        return x
    return Workload(waves, [(torch.ones(4, device=ctx.device),)])

class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.layer(x) * 2,))

class Second(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(8, 8)
    def doubled(self, tokens):
        return self.projection(tokens) * 2
    def forward(self, tokens):
        return torch.cond(tokens.sum() > 0, torch.sin, torch.cos, (self.doubled(tokens),))

@case(backend="aot_eager", dynamic=True)
def renamed_variables(ctx):
    return Workload((Second if AFTER else First)().to(ctx.device), [(torch.ones(3, 8, device=ctx.device),)])

def one(x):
    return x.sin() + 1

def two(hidden):
    waves = hidden.sin()
    return waves + 1

@case
def renamed_under_inductor(ctx):
    return Workload(two if AFTER else one, [(torch.ones(4, device=ctx.device),)])

@quick
def other_constant(ctx):
    return Workload(lambda x: x.sin() + AFTER, [(torch.ones(4, device=ctx.device),)])

@case(options={"unroll_reductions_threshold": 1 if AFTER else 8})
def other_code(ctx):
    return Workload(lambda x: x.sum(1), [(torch.ones(16, 4, device=ctx.device),)])
"""


@pytest.fixture(scope="module")
def changed(tmp_path_factory, device):
    project = Project(tmp_path_factory.mktemp("host") / "project", device)
    project.suite(SUITE)
    before, after = before_and_after(project, *UNTIMED)
    assert before.code == 0, before.output
    return project, after


@pytest.mark.parametrize("name", ["in_the_call", "in_a_pool", "in_a_new_thread", "behind_a_queue", "in_the_backward"])
def test_added_python_fails_at_its_line_on_any_thread(changed, name):
    project, run = changed
    (finding,) = run.findings(name)
    assert finding["check"] == "host_work" and finding["location"] == project.line_of("gate_s.py", "the added work")
    assert re.fullmatch(r"`gate_s.py: prepare`: 1 → 2000", finding["details"][0])


def test_work_in_a_library_is_put_down_to_the_line_that_asks_for_it(changed):
    project, run = changed
    assert run.findings("in_a_library", "host_work")[0]["location"] == project.line_of("gate_s.py", "the added copy")


def test_interpreting_a_graph_is_not_counted(changed):
    assert "host_work" not in changed[1].failed("longer_interpreted_graph"), changed[1].output
    assert changed[1].measured("longer_interpreted_graph")["host_work"]["per_call"] > 0


@pytest.mark.parametrize("name", ["moved_into_modules", "traced_away", "renamed_variables"])
def test_refactoring_passes(changed, name):
    assert changed[1].case(name)["verdict"] == "pass", changed[1].output


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("renamed_variables", "same graph"),
        ("renamed_under_inductor", "same graph"),
        ("other_constant", "other graph"),
        ("other_code", "same graph, other tuning"),
    ],
)
def test_the_program_is_known_without_its_names(changed, name, program):
    assert changed[1].case(name)["program"] == program


def severities(judgement, check):
    return [finding.severity for finding in judgement.findings if finding.check == check]


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        pytest.param({"host_work": HostWork(per_call=700)}, ["fail"], id="more"),
        pytest.param({"host_work": HostWork(per_call=590)}, [], id="under the floor"),
        pytest.param({"host_work": HostWork(per_call=700, spread=50)}, [], id="it does not repeat"),
        pytest.param({"host_work": HostWork(per_call=700), "flops": dataclasses.replace(measurement().flops, per_call=1e8)}, ["warn"], id="it pays"),
        pytest.param({"host_work": HostWork(per_call=700), "environment": dataclasses.replace(measurement().environment, python="3.13")}, ["warn"], id="other Python"),
    ],
)  # fmt: skip
def test_a_rise_against_500_calls(now, expected):
    assert severities(judge(measurement(**now)), "host_work") == expected


@pytest.mark.parametrize(("stored", "now", "expected"), [("a", "a", "warn"), ("a", "b", "fail"), ("", "b", "warn")])
def test_only_the_same_graph_puts_its_kernels_down_to_the_autotuner(stored, now, expected):
    def tuned(graph_hash, kernels):
        cost = CompileCost(graphs=1, ops=100, guards=200, time_s=5, autotuned=True, graph_hash=graph_hash)
        return measurement(compile_cost=cost, kernels=Kernels(per_call=kernels))

    assert severities(judge(tuned(now, 40), tuned(stored, 20)), "kernels") == [expected]
