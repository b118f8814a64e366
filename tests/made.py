"""Small records for tests of the pure stages."""

import dataclasses

from compile_gate.checks.registry import CHECKS
from compile_gate.checks.shared.context import CheckContext
from compile_gate.config.project import parse_config
from compile_gate.schema.measurement import (
    CompileCost,
    Coverage,
    CudaGraphs,
    Environment,
    Flops,
    HostWork,
    Kernels,
    Measurement,
    Memory,
    Outputs,
    OutputSketch,
    Shapes,
)
from compile_gate.schema.results import CaseResult, Results, verdict_of, worst
from compile_gate.schema.timing import Series, Timing
from compile_gate.schema.values import Comparison, Tally
from compile_gate.schema.variations import KnownVariations, VariationResults
from compile_gate.verdict.steps import judge_case

GPU = Environment(torch="2.11.0", python="3.12", device="GPU", cpu="host", threads=8, cuda="13.0")
CPU = dataclasses.replace(GPU, device="CPU", cuda=None)
STEADY = (1000.0, 1002.0, 998.0, 1001.0, 999.0)


def rules(text=""):
    return parse_config(f"[rules]\n{text}".encode(), "compile-gate.toml").rules


def series(times, device_us=(), **stages):
    middle = sorted(times)[len(times) // 2]
    return Series(
        typical_us=tuple(times),
        p95_us=tuple(1.1 * time for time in times),
        quantiles_us=tuple(middle * (0.9 + step / 100) for step in range(21)),
        mean_us=middle,
        wall_us=middle,
        device_us=tuple(device_us),
        kernels_us={"gemm": device_us[0]} if device_us else {},
        stages_us={name: tuple(values) for name, values in stages.items()},
    )


def timing(times=STEADY, eager=2000.0, stages=None, device_us=(), **fields):
    return Timing(subject=series(times, device_us, **stages or {}), eager=series([eager] * len(times)), **fields)


def scaled(factor, times=STEADY):
    return [factor * time for time in times]


def comparison(*differences, **fields):
    tallies = dict.fromkeys(("numerics", "gradients", "state", "randomness", "layout"), Tally(compared=3))
    return Comparison(**{"tallies": tallies, "differences": differences, **fields})


def outputs(loss=1.0):
    sketch = OutputSketch(path="output", dtype="float32", elements=1, steps=(loss,))
    return Outputs(sketches=(sketch,), dtype="float32", inputs=(0.0, 0.0), weights=(0.0, 0.0))


def measurement(**fields):
    return Measurement(
        **{
            "environment": GPU,
            "definition": {"grad": "True"},
            "values": comparison(),
            "variations": KnownVariations(),
            "variation_results": VariationResults(ran_compiled=4),
            "fallbacks": (),
            "cudagraphs": CudaGraphs(replays_per_call=0),
            "coverage": Coverage(graph_runs=1, outside_ops=0),
            "graph_breaks": (),
            "recompiles": (),
            "host_syncs": (),
            "kernels": Kernels(per_call=20, launches_per_call=20, families={"gemm": 20}),
            "memory": Memory(peak_bytes=2**30, working_bytes=2**20, leaked_bytes=0),
            "flops": Flops(per_call=1e9),
            "compile_cost": CompileCost(graphs=1, ops=100, guards=200, time_s=10),
            "timing": timing(),
            "custom": {},
            "shapes": Shapes(),
            "outputs": outputs(),
            "host_work": HostWork(per_call=500),
            **fields,
        }
    )


def judge(now, before=None, text="", **fields):
    return judge_case(CheckContext(now, before or measurement(), rules(text), frozenset(CHECKS), **fields))


def failed(judgement):
    return {finding.check for finding in judgement.findings if finding.severity == "fail"}


def kinds(judgement):
    return {finding.kind for finding in judgement.findings}


def case(name="s/f", now=None, before=None, runner="cuda-gpu", **fields):
    now, before = now or measurement(), before or measurement()
    judgement = judge(now, before)
    defaults = {"findings": judgement.findings, "figures": judgement.figures, "measurement": now, "reference": None}
    fields = defaults | {"checks": judgement.statuses} | fields
    fields.setdefault("verdict", verdict_of(fields["findings"], fields.get("errors", ())))
    return CaseResult(id=name, runner=runner, **fields)


def results(*cases, **fields):
    fields = {"runners": tuple({case.runner: 0 for case in cases}) or ("cuda-gpu",), "commit": "a" * 40} | fields
    return Results(verdict=worst(case.verdict for case in cases), cases=cases, **fields)
