"""The figures that the timing benchmark's records give."""

import random
import statistics
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import simulation
from simulation import Process

from compile_gate.config.checks import LatencyRule, Rules
from compile_gate.schema.files import adapter
from compile_gate.schema.results import CaseResult, Results
from compile_gate.schema.timing import Timing

KINDS = ("launch", "compute")
SIMULATED_RUNS = 2000


def _tolerance(kind: str, cuda: bool) -> float:
    return 0.01 if cuda and kind == "compute" else 0.05


def _cases(records: list[dict[str, Any]], stage: str, kind: str = "") -> list[CaseResult]:
    runs = (adapter(Results).validate_python(each["results"]) for each in records if each["stage"] == stage)
    return [case for run in runs for case in run.cases if kind in case.id.partition("kind=")[2]]


def _timing(case: CaseResult) -> Timing:
    assert case.measurement and case.measurement.timing, case.errors
    return case.measurement.timing


def _latency(case: CaseResult) -> Any:
    """Of wall time and device time, the one that failed; or else the one that can show the smaller slowdown."""
    figures = (figure for figure in case.figures if figure.check == "latency" and figure.basis)
    return min(figures, key=lambda figure: (figure.status != "worse", figure.detectable or 0))


def _processes(cases: list[CaseResult]) -> list[Process]:
    return [
        Process(*times, bool(timing.disturbances), device_us, base_device_us)
        for timing in map(_timing, cases)
        if timing.eager
        for *times, device_us, base_device_us in zip_longest(
            timing.subject.typical_us,
            timing.eager.typical_us,
            timing.base_ratios,
            timing.subject.device_us,
            timing.base.device_us if timing.base else (),
        )
    ]


def _drawn(rng: random.Random, pool: list[Process]) -> list[Process]:
    """No process is drawn twice until they run out."""
    return rng.sample(pool, len(pool)) * 2


def _simulate(records: list[dict[str, Any]], stage: str, cuda: bool) -> float:
    """The share of 20-case runs that fail. The cases of a kind do the same work, so a run's processes are pooled.

    Each simulated run takes its baselines from one recorded quiet run and its processes from another run, so that
    the drift between runs is in it.
    """
    rng = random.Random(0)
    runs = [each for each in records if each["stage"] == stage or (stage == "stored" and each["stage"] == "refresh")]
    pools = [{kind: _processes(_cases([run], run["stage"], kind)) for kind in KINDS} for run in runs]
    templates = {kind: _cases(records, stage, kind)[0].measurement for kind in KINDS}
    rules = {kind: Rules(latency=LatencyRule(tolerance=f"{100 * _tolerance(kind, cuda)}%")) for kind in KINDS}
    failed = 0
    for _ in range(SIMULATED_RUNS):
        first = rng.choice([index for index, run in enumerate(runs) if not run["busy"]])
        second = rng.choice([index for index in range(len(runs)) if index != first])
        findings = []
        for kind in KINDS * 10:
            old, new = (_drawn(rng, pools[index][kind]) for index in (first, second))
            paired = stage == "against"
            stored = None if paired else simulation.run_case(templates[kind], old, rules[kind], None).measurement
            findings += simulation.run_case(templates[kind], new, rules[kind], stored, against=paired).findings
        failed += any(finding.severity == "fail" for finding in findings)
    return failed / SIMULATED_RUNS


def _rival(records: list[dict[str, Any]], stage: str, kind: str, cuda: bool) -> str:
    saved = next(each["medians"] for each in records if each["stage"] == "rival saved")
    runs = [each["medians"] for each in records if each["stage"] == f"rival {stage}"]
    limits = {
        name: saved[name] * (1 + _tolerance("compute" if "compute" in name else "launch", cuda)) for name in saved
    }
    verdicts = [median > limits[name] for run in runs for name, median in run.items() if kind in name]
    return f"{sum(verdicts)} of {len(verdicts)}"


def rows(records: list[dict[str, Any]], cuda: bool) -> Iterator[str]:
    stages = {each["stage"] for each in records}
    groups = [(kind, False, kind) for kind in KINDS] if cuda else [("quiet", False, ""), ("busy", True, "")]
    for stage in (each for each in ("stored", "against") if each in stages):
        for label, busy, kind in groups:
            if cases := _cases([each for each in records if each.get("busy") == busy], stage, kind):
                failed = sum(case.verdict in ("fail", "error") for case in cases)
                unsure = sum(any(figure.status == "inconclusive" for figure in case.figures) for case in cases)
                detectable = statistics.median(_latency(case).detectable for case in cases)
                yield (
                    f"unchanged, {stage}, {label}: {failed} of {len(cases)} fail, "
                    f"{unsure} inconclusive, median detectable {detectable:.1%}"
                )
        yield f"simulated 20-case runs that fail, {stage}: {_simulate(records, stage, cuda):.2%} of {SIMULATED_RUNS}"
    for kind in KINDS if "planted" in stages else ():
        figures = [_latency(case) for case in _cases(records, "planted", kind)]
        size = statistics.median(figure.now / figure.baseline - 1 for figure in figures)
        caught = sum(figure.status == "worse" for figure in figures)
        yield f"planted, {kind}: {caught} of {len(figures)} caught, measured {size:+.1%}"
    if "rival planted" in stages:
        yield f"pytest-benchmark, unchanged: {_rival(records, 'unchanged', '', cuda)} fail"
        yield from (
            f"pytest-benchmark, planted, {kind}: {_rival(records, 'planted', kind, cuda)} caught" for kind in KINDS
        )
    if {"script", "stored"} <= stages:
        scripts = [each for each in records if each["stage"] == "script"]
        quiet = [each for each in records if each["stage"] == "stored" and not each["busy"]]
        ours, theirs = (
            statistics.median(e["seconds"] for e in quiet),
            20 * statistics.fmean(e["seconds"] for e in scripts),
        )
        yield f"20 cases: {ours:.0f} s against {theirs:.0f} s ({len(scripts)} scripts run), {theirs / ours:.1f}×"
        ours = statistics.median(each.subject_us for each in _processes(_cases(quiet, "stored", "compute")))
        medians = [each["median_us"] for each in scripts if each["kind"] == "compute"]
        theirs = statistics.median(medians)
        spread = f"{min(medians):.0f} to {max(medians):.0f}"
        yield f"latency: {ours:.0f} us against {theirs:.0f} us ({spread}), {ours / theirs - 1:+.1%}"
    for case in _cases(records, "corpus after"):
        figure = _latency(case)
        yield f"the timed pair: latency is {figure.status}, {figure.now / figure.baseline:.1f}×"
