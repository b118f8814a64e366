"""`explain --tune` tries each way for real, ranks only those that are right, and prints the line to write."""

import dataclasses
import json
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import made
import pytest
from simulation import SPEC
from support import Project

from compile_gate.engine.options import Options
from compile_gate.engine.tuning import run as tuning_run
from compile_gate.engine.workers.process import Cancelled
from compile_gate.schema.measurement import About
from compile_gate.schema.results import CheckStatus, Finding
from compile_gate.schema.tuning import COMPILED_KEY, CompileSettings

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
    model, loss = Net(), lambda y: y.square()
    if ctx.compiled:
        loss = torch.compile(loss, **ctx.compile_kwargs)
        model.compile(**ctx.compile_kwargs)
    return Workload(lambda x: loss(model(x)), [Call(torch.randn(2, 4))], self_compiled=True)

early = torch.compile(lambda x: x.sin(), backend="eager")

@case
def compiled_on_import(ctx):
    later = torch.compile(lambda x: x.cos(), backend="eager")
    return Workload(lambda x: later(early(x)), [Call(torch.randn(2))], self_compiled=True)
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


def tune(monkeypatch, tmp_path, measure, *, budget_runs_out=False, findings=()):
    """Tune one case, with `measure` in the place of its builds, and return the results."""
    ran_out = threading.Event()
    if budget_runs_out:
        ran_out.set()
    session = SimpleNamespace(
        cases=[SPEC],
        runner=SimpleNamespace(environment=made.CPU, workspace=SimpleNamespace(scratch=tmp_path)),
        progress=SimpleNamespace(say=print),
        stopping_after=lambda seconds: nullcontext(ran_out),
    )
    times = SimpleNamespace(before_us=1.0, after_us=1.0)
    builds = SimpleNamespace(measure=measure, eager_peak_bytes=lambda: 1, time_beside=lambda *ways: times)
    monkeypatch.setattr(tuning_run, "open_session", lambda *_: nullcontext(session))
    monkeypatch.setattr(tuning_run, "TunedBuilds", lambda *_: builds)
    monkeypatch.setattr(tuning_run, "mean_times", lambda samples: times)
    explained = dataclasses.replace(made.case(SPEC.id), findings=findings)
    return tuning_run.with_tunings(None, Options(), None, made.results(explained), 600)


def way_with(*findings, **measured):
    result = made.case(now=made.measurement(about=About(info={COMPILED_KEY: "yes"}), **measured))
    return dataclasses.replace(result, findings=findings, checks=(CheckStatus(check="numerics", status="judged"),))


@pytest.mark.parametrize(
    ("check", "kind", "is_ranked"),
    [("variations", "wrong_variation", False), ("numerics", "wrong_value", False), ("layout", "other_strides", True)],
)
def test_a_wrong_way_is_not_ranked_although_its_finding_only_warns(monkeypatch, tmp_path, check, kind, is_ranked):
    finding = Finding(check=check, kind=kind, severity="warn", message="Planted.", acceptable=check == "variations")
    results = tune(monkeypatch, tmp_path, lambda settings, _: way_with(finding) if settings.dynamic else way_with())
    ranked = [way.settings for way in results.cases[0].tuning.ranked]
    assert CompileSettings() in ranked and (CompileSettings(dynamic=True) in ranked) == is_ranked


def test_a_cpu_that_was_slow_while_the_best_way_was_timed_does_not_change_the_ranking(monkeypatch, tmp_path):
    def measure(settings, timeout_s):
        if settings == CompileSettings():
            return way_with(timing=made.timing(times=(1200.0,), eager=8000.0))
        return way_with(timing=made.timing(times=(1000.0,), eager=2000.0))

    best, second, *_, eager = tune(monkeypatch, tmp_path, measure).cases[0].tuning.ranked
    assert best.settings == CompileSettings()
    assert [way.latency_us for way in (best, second, eager)] == pytest.approx([300, 1000, 2000], rel=0.02)


@pytest.mark.parametrize("modes_run", [True, False])
def test_the_guess_about_modes_stays_only_if_no_other_mode_was_measured(monkeypatch, tmp_path, modes_run):
    guess = Finding(check="speedup", kind="mode_advice", severity="info", message='Try `mode="max-autotune"`.')
    other = Finding(check="fallback", kind="uncompiled_time", severity="warn", message="Planted.")

    def measure(settings, timeout_s):
        if settings.mode != "default" and not modes_run:
            raise Cancelled
        return way_with()

    (case,) = tune(monkeypatch, tmp_path, measure, budget_runs_out=True, findings=(other, guess)).cases
    assert case.findings == ((other,) if modes_run else (other, guess))


def test_a_way_by_blocks_that_compiled_no_block_is_not_ranked(monkeypatch, tmp_path):
    results = tune(monkeypatch, tmp_path, lambda *_: way_with())
    assert [way.settings for way in results.cases[0].tuning.unranked] == [CompileSettings(blocks=True)]


@pytest.mark.parametrize(("budget_runs_out", "word", "code"), [(True, "budget", 0), (False, "stopped", 3)])
def test_a_signal_is_an_error_and_the_end_of_the_budget_is_none(monkeypatch, tmp_path, budget_runs_out, word, code):
    def measure(settings, timeout_s):
        if settings != CompileSettings():
            raise Cancelled
        return way_with()

    results = tune(monkeypatch, tmp_path, measure, budget_runs_out=budget_runs_out)
    tuning = results.cases[0].tuning
    assert len(tuning.ranked) == 2 and word in tuning.unranked[0].reason
    assert (results.exit_code, bool(results.errors)) == (code, bool(code))
