"""Regions are timed: once in their replay, and in further runs of the script only if that can change the verdict."""

import dataclasses
import threading

import pytest
from made import GPU, case, measurement, scaled, timing
from simulation import SPEC
from support import Project, before_and_after
from test_planner import Script

from compile_gate.checks.registry import CHECKS
from compile_gate.engine.cases import steps
from compile_gate.engine.cases.case_config import of_base
from compile_gate.engine.workers.admission import Admission
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.measurement import Flops, HostWork
from compile_gate.schema.variants import COMPILED, EAGER
from compile_gate.verdict.accept import accepted
from compile_gate.verdict.steps import join_regions

REGION = dataclasses.replace(SPEC, is_region=True, exclusive=True)
DEFINITION = {"grad": "True", "region": "True", "shapes": "a"}
BASE = of_base(COMPILED)


def region(**fields):
    return measurement(**{"definition": DEFINITION, "timing": timing([1000.0]), **fields})


@dataclasses.dataclass
class RegionScript(Script):
    counts: dict = dataclasses.field(default_factory=dict)

    def outcome(self, step):
        if isinstance(step, steps.RunProbesStep):
            return dict.fromkeys(step.builds, region(timing=None, values=None, **self.counts))
        return super().outcome(step)

    def run(self, **fields):
        return super().run(spec=REGION, **{"stored": facts_of(region())} | fields)


@pytest.mark.unit
class TestThePlan:
    def test_a_baseline_takes_one_run(self):
        script = RegionScript()
        result = script.run(stored=None, refreshing=True)
        assert script.starts == [[EAGER], [COMPILED]] and result.measurement.timing.speedups == (2.0,)

    def test_drift_from_the_baseline_costs_no_run_and_no_warning(self):
        script = RegionScript(subject_us=3000.0)
        assert script.run().verdict == "pass" and len(script.starts) == 2

    def test_only_a_pair_can_call_its_wall_time_better(self):
        assert "better" not in {figure.status for figure in RegionScript(subject_us=100.0).run().figures}

    def test_a_slowdown_beyond_the_drift_fails_without_a_base(self):
        assert RegionScript(subject_us=6000.0).run().verdict == "fail"

    def test_an_unchanged_region_is_not_timed_in_a_pair(self):
        script = RegionScript()
        assert script.run(pairing="base").verdict == "pass" and len(script.starts) == 2

    @pytest.mark.parametrize(("base_ratio", "verdict", "pairs"), [(1.0, "pass", 1), (1.2, "fail", 5)])
    def test_a_pair_settles_what_drift_could_explain(self, base_ratio, verdict, pairs):
        script = RegionScript(subject_us=1200.0, base_ratio=base_ratio)
        result = script.run(pairing="base", pairs_side_by_side=True)
        assert result.verdict == verdict and len(result.measurement.timing.base_ratios) == pairs
        assert [set(start) for start in script.starts[2:4]] == [{BASE, COMPILED}, {EAGER}]

    def test_revisions_that_cannot_run_side_by_side_take_turns(self):
        script = RegionScript(subject_us=1200.0, base_ratio=1.2)
        assert script.run(pairing="base").verdict == "fail" and {len(start) for start in script.starts} == {1}

    def test_changed_code_gets_a_pair_although_a_faster_machine_hides_its_slowdown(self):
        script = RegionScript(base_ratio=1.2, counts={"host_work": HostWork(per_call=1000)})
        result = script.run(text='host_work = { severity = "warn" }', pairing="base")
        assert [finding.check for finding in result.findings if finding.severity == "fail"] == ["latency"]

    def test_a_region_that_fails_by_its_counts_gets_no_further_run(self):
        script = RegionScript(subject_us=1200.0, base_ratio=1.2, counts={"flops": Flops(per_call=2e9)})
        assert script.run(pairing="base").verdict == "fail" and len(script.starts) == 2


@pytest.mark.unit
@pytest.mark.parametrize(("factor", "verdict"), [(15, "warn"), (17, "fail")])
def test_other_shapes_explain_a_rise_in_cost_up_to_a_bound(factor, verdict):
    now = region(definition=DEFINITION | {"shapes": "b"}, flops=Flops(per_call=factor * 1e9))
    result = case("commands/train/f", now, region(), reference=facts_of(region()))
    assert join_regions(case("commands/train"), [result], ())[1].verdict == verdict


@pytest.mark.unit
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.1, "fail")])
def test_device_time_is_judged_against_a_baseline_of_one_process(factor, verdict):
    before = region(environment=GPU, timing=timing([1000.0], device_us=[1000.0]))
    assert case(now=region(timing=timing(device_us=scaled(factor))), before=before).verdict == verdict


@pytest.mark.unit
@pytest.mark.parametrize(
    ("device_us", "flops", "stored_us"), [(1002.0, 1e9, 1000.0), (700.0, 1e9, 700.0), (1500.0, 2e9, 1500.0)]
)
def test_a_refresh_stores_the_times_of_one_process_if_they_or_the_counts_moved(device_us, flops, stored_us):
    before = accepted(case(now=region(timing=timing([1000.0], device_us=[1000.0]))), None, frozenset(CHECKS))
    now = region(timing=timing([1000.0], device_us=[device_us]), flops=Flops(per_call=flops))
    after = accepted(case(now=now, before=before, reference=before), before, frozenset(CHECKS))
    assert after.timing.subject.device_us == (stored_us,)


@pytest.mark.unit
def test_the_runs_of_a_pair_share_one_reservation_whatever_their_ids():
    stop = threading.Event()
    stop.set()  # so that any wait raises
    admission = Admission(2**30, stop, gauge=None)
    with admission.alone("commands/new"):
        with admission.alone("commands/old"):
            pass
        assert admission.others("s/f") == ["commands/new"]
    assert not admission.others("s/f")


WAITING = """
import time, torch
@torch.compiler.disable
def wait(seconds):
    time.sleep(seconds)
def slowed(x):
    wait(0.05)
    return x.sin()
def steady(x):
    wait(0.050001)
    return x.cos()
"""
TRAIN = """
import torch, model
for function in (model.slowed, model.steady):
    torch.compile(function, backend="eager")(torch.ones(4))
"""


@pytest.mark.slow
def test_a_slowdown_that_no_count_shows_fails_in_a_pair(project):
    project.write("model.py", WAITING)
    project.write("train.py", TRAIN)
    config = '[[commands]]\nname = "train"\nrun = ["python", "train.py"]\n[rules]\nlatency = { processes = 3 }'
    project.write("compile-gate.toml", config)
    project.commit()
    project.edit("model.py", "wait(0.05)", "wait(0.11)")
    run = project.gate("check", "--against", "HEAD", "--only", "latency,fallback")
    assert run.failed("slowed") == {"latency"} and not run.failed("steady"), run.output
    assert run.measured("slowed")["timing"]["base_ratios"] and run.measured("steady")["timing"]["base_ratios"]


@pytest.mark.cuda
def test_more_device_time_fails_against_the_baseline(tmp_path):
    project = Project(tmp_path / "project", "cuda")
    project.write(
        "train.py",
        """
        import os, torch
        spin = torch.compiler.disable(lambda: torch.cuda._sleep(int(os.environ["CYCLES"])))
        def step(x):
            spin()
            return x.sin()
        torch.compile(step, backend="eager")(torch.ones(4, device="cuda"))
        """,
    )
    config = '[[commands]]\nname = "train"\nrun = ["python", "train.py"]\n[rules]\nlatency = { processes = 2 }'
    project.write("compile-gate.toml", config)
    only = ("--only", "latency,speedup,fallback")
    assert project.gate("refresh", *only, CYCLES="1000000").measured("step")["timing"]["subject"]["device_us"]
    run = project.gate("check", *only, CYCLES="2000000")
    assert "device time" in {finding["subject"] for finding in run.findings("step", "latency")}, run.output


@pytest.mark.slow
def test_explain_says_what_a_region_gains_and_how_much_of_the_step_is_not_compiled(project):
    project.write(
        "train.py",
        """
        import time, torch
        def f(x):
            if not torch.compiler.is_compiling():
                time.sleep(0.05)
            return x.sin()
        compiled = torch.compile(f, backend="aot_eager")
        for step in range(6):
            compiled(torch.ones(4))
            time.sleep(0.2)
        """,
    )
    run = project.gate("explain", "--device", "cpu", "--json", project.results_file, "--", "python", "train.py")
    assert run.measured("train")["anatomy"]["step_share"] < 0.5, run.output
    for words in ("of its step is not compiled", "eager's speed", "of compiling have paid after", "Time by line"):
        assert words in run.output


@pytest.mark.slow
@pytest.mark.weekly
def test_a_loaded_package_is_a_region_without_an_eager_side(tmp_path, device):
    project = Project(tmp_path / "project", device)
    project.write(
        "serve.py",
        f"""
        import os, torch
        class Net(torch.nn.Module):
            def forward(self, x):
                for _ in range(2 if os.environ["SIDE"] == "before" else 12):
                    x = (x @ x).sin()
                return x
        x, path = torch.eye(16, device="{device}"), os.environ["SIDE"] + ".pt2"
        if not os.path.exists(path):
            torch._inductor.aoti_compile_and_package(torch.export.export(Net(), (x,)), package_path=path)
        import torch._inductor.codecache
        torch._inductor.aoti_load_package(path)(x)
        """,
    )
    project.write("compile-gate.toml", '[[commands]]\nname = "serve"\nrun = ["python", "serve.py"]')
    before, after = before_and_after(project, "--skip", "compile_cost,memory")
    statuses = {status["check"]: status["status"] for status in before.case("AOTICompiledModel")["checks"]}
    assert (statuses["numerics"], statuses["latency"], before.code) == ("not_applicable", "judged", 0), before.output
    assert "kernels" in after.failed("AOTICompiledModel"), after.output
