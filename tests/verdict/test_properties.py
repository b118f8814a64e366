"""What holds of the judge in every situation, tried on generated ones with a fixed seed."""

import dataclasses
import math
from dataclasses import dataclass, field

import made
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from compile_gate.checks.registry import CHECKS
from compile_gate.checks.shared.context import CheckContext
from compile_gate.schema import measurement as records
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.results import CaseResult, verdict_of
from compile_gate.schema.timing import Timing
from compile_gate.verdict import inheritance
from compile_gate.verdict.steps import judge_case, mark_inherited

pytestmark = pytest.mark.unit

RULES = made.rules('outputs = { severity = "fail" }')
VERDICTS = ("pass", "warn", "fail")
# Each figure, with its check and the factor that must fail. A fixed break can explain graphs of 140 times the size.
FIGURES = {
    "kernels": ("kernels", 10),
    "launches": ("kernels", 10),
    "host calls": ("host_work", 10),
    "memory per call": ("memory", 10),
    "weights": ("memory", 10),
    "leak": ("memory", 10),
    "FLOPs": ("flops", 10),
    "captured operators": ("compile_cost", 200),
    "guards": ("compile_cost", 200),
    "operators outside graphs": ("fallback", 10),
    "breaks": ("graph_breaks", 10),
    "breaks inside torch": ("graph_breaks", 10),
    "breaks met": ("graph_breaks", 10),
    "recompiles": ("recompiles", 10),
    "metric": ("custom", 10),
    "first output": ("outputs", 10),
    "second output": ("outputs", 10),
    "host time": ("latency", 600),  # it is as little as 2% of a call
    "kernel time": ("latency", 100),
}
OF_A_SCRIPT = ("weights", "captured operators", "guards", "breaks", "breaks inside torch", "recompiles", "first output")


@dataclass(frozen=True)
class Situation:
    """All that may differ from the baseline beside the figures, and all that may soften a verdict."""

    cuda: bool = True
    script: bool = False
    software: dict = field(default_factory=dict)
    other_host: bool = False
    tuning: str = "other graph"
    fixed_break: bool = False
    graph_runs: int = 2
    busy_share: float = 0.5  # of a call, in the baseline
    disturbed: bool = False
    eager: float = 1
    processes: int = 5
    time_spread: float = 0.002
    host_spread: float = 0
    dtype: str = "float32"
    rounding: float | None = 0.0
    paired: bool = False


SITUATIONS = st.builds(
    Situation,
    cuda=st.booleans(),
    script=st.sampled_from([False, False, False, True]),
    software=st.sampled_from([{}, {}, {"torch": "2.12.0"}, {"python": "3.13"}, {"packages": {"timm": "2"}}]),
    other_host=st.sampled_from([False, False, True]),
    tuning=st.sampled_from(["other graph", "same graph", "max-autotune", "padded"]),
    fixed_break=st.booleans(),
    graph_runs=st.sampled_from([2, 32]),
    busy_share=st.sampled_from([0.1, 0.5, 0.9, 0.98]),
    disturbed=st.booleans(),
    eager=st.sampled_from([1, 0.7, 1.2, 2, 1000]),
    processes=st.sampled_from([5, 1, 2, 15]),
    time_spread=st.sampled_from([0.002, 0.03, 0.3]),
    host_spread=st.sampled_from([0, 100, 1e9]),
    dtype=st.sampled_from(["float32", "bfloat16", "float8_e4m3fn", "int64"]),
    rounding=st.sampled_from([0.0, None, 0.1, 100.0]),
    paired=st.sampled_from([False, False, True]),
)
STEPS = (1.03, 1.07, 1.15, 1.3, 1.6, 2.5, 5)
# A revision is the factor by which each figure is worse than the baseline's. The others are as they were.
REVISIONS = st.dictionaries(st.sampled_from(list(FIGURES)), st.sampled_from([0.1, 0.5, 0.9, *STEPS]), max_size=3)
BASES = st.none() | REVISIONS


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def series(situation, revision, processes):
    kernel_us = 1000 * situation.busy_share * revision.get("kernel time", 1)
    host_us = 1000 * (1 - situation.busy_share) * revision.get("host time", 1)
    noise = [math.exp(situation.time_spread * (1, -1, 0)[number % 3]) for number in range(processes)]
    device_us = [kernel_us] * processes if situation.cuda else ()
    found = made.series(made.scaled(kernel_us + host_us, noise), device_us)
    return dataclasses.replace(found, kernels_us={"triton_poi_fused_add": kernel_us} if device_us else {})


def timing(situation, revision, base):
    ours = series(situation, revision, situation.processes)
    found = Timing(
        subject=ours,
        eager=made.series([2000.0 * situation.eager] * situation.processes),
        disturbances=("The machine was busy.",) * situation.disturbed,
        device_disturbed=situation.disturbed,
    )
    if not situation.paired or situation.software:  # no pair is made after an upgrade
        return found
    theirs = series(situation, base or {}, situation.processes)
    ratios = tuple(time / theirs.latency_us for time in ours.typical_us)
    return dataclasses.replace(found, base=theirs, base_ratios=ratios)


def events(kind, count, per_call=None, **fields):
    lines = range(1, 1 + math.ceil(count))
    return tuple(
        records.Event(kind=kind, file="model.py", line=line, code=f"{kind} {line}", per_call=per_call, **fields)
        for line in lines
    )


def outputs(situation, revision):
    sketches = []
    for path, size in (("first output", 1.0), ("second output", 7.0)):
        size *= max(revision.get(path, 1), 1)  # no change of an output is one for the better
        fields = {"elements": 100, "rms": size, "sums": (size, -size, size), "rounding": situation.rounding}
        sketches.append(records.OutputSketch(path=path, dtype=situation.dtype, **fields))
    coarsest = "bfloat16" if situation.dtype == "int64" else situation.dtype
    return records.Outputs(sketches=tuple(sketches), dtype=coarsest, inputs=(), weights=())


def measured(situation, revision, *, is_baseline=False, base=None):
    def scaled(figure, value):
        return value * revision.get(figure, 1)

    if is_baseline:
        calm = {"software": {}, "other_host": False, "fixed_break": False, "disturbed": False, "paired": False}
        situation = dataclasses.replace(situation, eager=1, processes=5, **calm)
    environment = dataclasses.replace(made.GPU if situation.cuda else made.CPU, **situation.software)
    tuning = "same graph" if is_baseline else situation.tuning
    families = {"triton_poi_fused_add": 20}
    if tuning == "padded":
        families["triton_poi_fused_mm"] = 20
    ops, working_bytes = round(scaled("captured operators", 100)), round(scaled("memory per call", 2**26))
    rate = scaled("breaks met", 1)
    breaks = events("item", scaled("breaks", 1), rate) + events("print", not situation.fixed_break, 1)
    breaks += events("jump", scaled("breaks inside torch", 1), rate, internal=True)
    return made.measurement(
        environment=dataclasses.replace(environment, cpu="other" if situation.other_host else "host"),
        definition={"command": "train", "values": "loss"} if situation.script else {"grad": "True"},
        kernels=records.Kernels(
            per_call=scaled("kernels", 20), launches_per_call=scaled("launches", 20), families=families
        ),
        host_work=records.HostWork(per_call=scaled("host calls", 500), spread=situation.host_spread),
        memory=records.Memory(
            peak_bytes=round(scaled("weights", 2**28)) + working_bytes,
            working_bytes=working_bytes,
            leaked_bytes=scaled("leak", 1000),
        ),
        flops=records.Flops(per_call=scaled("FLOPs", 1e9)),
        compile_cost=records.CompileCost(
            graphs=2,
            ops=ops,
            guards=round(scaled("guards", 200)),
            time_s=10,
            autotuned=situation.tuning == "max-autotune",
            graph_hash="other" if tuning == "other graph" else "same",
            code_hash=tuning,
        ),
        coverage=records.Coverage(graph_runs=situation.graph_runs, outside_ops=scaled("operators outside graphs", 50)),
        graph_breaks=breaks,
        recompiles=events("shape", scaled("recompiles", 1)),
        custom={"loss": records.CustomMetric(value=scaled("metric", 2.0))},
        outputs=outputs(situation, revision),
        timing=timing(situation, revision, base),
    )


def judged(situation, revision, base):
    """The result of `check`, with `--base` if there is one."""
    baseline = facts_of(measured(situation, {}, is_baseline=True))

    def result(now, checks, pairing):
        judgement = judge_case(CheckContext(now, baseline, RULES, checks, cases=20, pairing=pairing))
        verdict = verdict_of(judgement.findings, judgement.errors)
        return CaseResult(
            id="s/f", runner="r", verdict=verdict, findings=judgement.findings, measurement=now, reference=baseline
        )

    ours = result(measured(situation, revision, base=base), frozenset(CHECKS), "base")
    checks = inheritance.checks_to_try(ours, frozenset(CHECKS), against_stored=True)
    if base is None or not checks:
        return ours
    theirs = result(measured(situation, base), checks, None)
    return mark_inherited(ours, theirs, RULES, checks, may_inherit=True)


def harshness(result):
    """The warning that a break was fixed goes away when the break comes back, and so is left out."""
    losses = [finding for finding in result.findings if not finding.gain]
    return VERDICTS.index(verdict_of(losses, ()))


def is_compared(figure, situation):
    if situation.script:
        return figure in OF_A_SCRIPT
    return FIGURES[figure][0] != "latency" or situation.cuda or not situation.other_host


def assert_never_better(figure, situation, revision, base):
    if figure == "captured operators":  # the autotuner is excused for the same graph alone, and not for a smaller one
        situation = dataclasses.replace(situation, tuning="other graph")
    results = [judged(situation, revision | {figure: factor}, base) for factor in (0.5, 1, *STEPS, 20)]
    verdicts = [harshness(result) for result in results]
    assert verdicts == sorted(verdicts)


@pytest.mark.parametrize("figure", FIGURES)
@seeded(15)
@given(SITUATIONS, REVISIONS, BASES)
def test_a_worse_figure_never_gives_a_better_verdict(figure, situation, revision, base):
    assert_never_better(figure, situation, revision, base)


@seeded(200)
@given(SITUATIONS, st.permutations(["host time", "kernel time"]), st.sampled_from([0.5, 1, *STEPS]))
@example(Situation(tuning="same graph", busy_share=0.9), ["kernel time", "host time"], 1.6)
def test_a_longer_time_never_gives_a_better_verdict(situation, parts, other_factor):
    """Times have the most waivers, so they are also tried without a failing count to hide behind."""
    part, other_part = parts
    assert_never_better(part, dataclasses.replace(situation, script=False), {other_part: other_factor}, None)


@pytest.mark.parametrize("figure", FIGURES)
@seeded(40)
@given(SITUATIONS, REVISIONS, BASES)
def test_a_large_regression_always_fails(figure, situation, revision, base):
    check, factor = FIGURES[figure]
    factor *= max([1, *(base or {}).values()])
    if not is_compared(figure, situation):
        situation = dataclasses.replace(situation, script=False, other_host=False)
    findings = judged(situation, revision | {figure: factor}, base).findings
    assert check in {finding.check for finding in findings if finding.severity == "fail"}


@seeded(100)
@given(SITUATIONS)
def test_unchanged_figures_never_fail(situation):
    assert judged(situation, {}, None).verdict != "fail"
