"""One self-contained page, without scripts: findings, latency distributions, stage shares and kernel diffs."""

import math
from dataclasses import dataclass

from compile_gate.report import scorecard, view
from compile_gate.report.templating import template
from compile_gate.schema.results import CaseResult, Results
from compile_gate.schema.timing import Series

_KERNEL_ROWS = 25


@dataclass(frozen=True)
class Strip:
    """One distribution. `at` places each fifth percentile on the case's axis, in percent of its width."""

    name: str
    series: Series
    at: dict[int, float]


@dataclass(frozen=True)
class Chart:
    strips: list[Strip]
    ticks: list[tuple[float, float]]


def _chart(case: CaseResult) -> Chart | None:
    timing = case.measurement.timing if case.measurement else None
    if timing is None:
        return None
    stored = case.reference.timing.subject if case.reference and case.reference.timing else None
    named = {
        "eager": timing.eager,
        "compiled" if timing.eager else "now": timing.subject,
        "baseline": timing.base or stored,
    }
    sides = {name: series for name, series in named.items() if series}
    # A logarithmic axis that ends soon after the slowest p95, so that one outlier does not flatten the rest.
    low = math.log(min(series.percentile(0) for series in sides.values())) - 0.05
    high = math.log(max(series.percentile(95) for series in sides.values())) + 0.15

    def place(value_us: float) -> float:
        return round(min(100.0, 100 * (math.log(value_us) - low) / (high - low)), 2)

    strips = [Strip(name, s, {p: place(s.percentile(p)) for p in range(0, 101, 5)}) for name, s in sides.items()]
    return Chart(strips, [(share, math.exp(low + (high - low) * share / 100)) for share in (10, 30, 50, 70, 90)])


def _kernel_rows(case: CaseResult) -> list[tuple[str, float | None, float]]:
    """(family, baseline, now), those that moved most first."""
    if not case.measurement or not case.measurement.kernels:
        return []
    now = case.measurement.kernels.families
    before = case.reference.kernels.families if case.reference and case.reference.kernels else None
    rows = [(name, None if before is None else before.get(name, 0), now.get(name, 0)) for name in (before or {}) | now]
    return sorted(rows, key=lambda row: (-abs(row[2] - (row[1] or 0)), -row[2], row[0]))[:_KERNEL_ROWS]


def render(results: Results) -> str:
    return template("page.html.j2").render(
        results=results,
        cases=view.by_urgency(results.cases),
        chart_of=_chart,
        kernel_rows=_kernel_rows,
        stage_shares=scorecard.stage_shares,
    )
