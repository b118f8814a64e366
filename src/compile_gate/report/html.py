"""Renders one self-contained page without scripts: findings, latency distributions, stage shares and kernel counts."""

import math
from dataclasses import dataclass

from compile_gate.report import scorecard, view
from compile_gate.report.templating import template
from compile_gate.schema.results import CaseResult, Results
from compile_gate.schema.timing import Series, Timing

_KERNEL_ROWS = 25


@dataclass(frozen=True)
class Strip:
    """One distribution. `at` places each fifth percentile on the case's axis, in percent of its width."""

    name: str
    series: Series
    at: dict[int, float]


@dataclass(frozen=True)
class Chart:
    """The distributions of one case on one axis. A tick is a position in percent, and its time in microseconds."""

    strips: list[Strip]
    ticks: list[tuple[int, float]]


def _charted_series(case: CaseResult, timing: Timing) -> dict[str, Series]:
    """Return the times to draw, by their label."""
    charted = {"now": timing.subject}
    if timing.eager:
        charted = {"eager": timing.eager, "compiled": timing.subject}
    if timing.base:
        charted["baseline"] = timing.base
    elif case.reference and case.reference.timing:
        charted["baseline"] = case.reference.timing.subject
    return charted


def _chart(case: CaseResult) -> Chart | None:
    """Return the chart of the case's single calls, or None if it was not timed."""
    if case.measurement is None or case.measurement.timing is None:
        return None
    charted = _charted_series(case, case.measurement.timing)
    # A logarithmic axis that ends soon after the slowest p95, so that one outlier does not flatten the rest.
    low = math.log(min(series.percentile(0) for series in charted.values())) - 0.05
    high = math.log(max(series.percentile(95) for series in charted.values())) + 0.15

    def position(value_us: float) -> float:
        return round(min(100.0, 100 * (math.log(value_us) - low) / (high - low)), 2)

    strips = []
    for name, series in charted.items():
        positions = {percent: position(series.percentile(percent)) for percent in range(0, 101, 5)}
        strips.append(Strip(name, series, positions))
    ticks = [(percent, math.exp(low + (high - low) * percent / 100)) for percent in (10, 30, 50, 70, 90)]
    return Chart(strips, ticks)


def _kernel_rows(case: CaseResult) -> list[tuple[str, float | None, float]]:
    """Return each kernel family with its count in the baseline and now. Those that moved most come first."""
    if not case.measurement or not case.measurement.kernels:
        return []
    now = case.measurement.kernels.families
    has_baseline = False
    before: dict[str, float] = {}
    if case.reference and case.reference.kernels:
        has_baseline, before = True, case.reference.kernels.families

    def rank(family: str) -> tuple[float, float, str]:
        count = now.get(family, 0)
        return -abs(count - before.get(family, 0)), -count, family

    rows = []
    for family in sorted(before | now, key=rank)[:_KERNEL_ROWS]:
        was = before.get(family, 0) if has_baseline else None
        rows.append((family, was, now.get(family, 0)))
    return rows


def render(results: Results) -> str:
    """Return the page."""
    return template("page.html.j2").render(
        results=results,
        cases=view.by_urgency(results.cases),
        chart_of=_chart,
        kernel_rows=_kernel_rows,
        stage_shares=scorecard.stage_shares,
    )
