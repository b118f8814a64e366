"""Renders the scorecard, which shows what each case costs without judging it, as markdown and as CSV."""

import csv
import io
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from compile_gate.report import view
from compile_gate.report.templating import template
from compile_gate.report.text import for_spreadsheet
from compile_gate.schema.measurement import About, Measurement, Profile
from compile_gate.schema.results import CaseResult, Results
from compile_gate.schema.timing import Series
from compile_gate.schema.variants import Trait
from compile_gate.text.quantities import show, significant

_MODE = re.compile(r"(?<=[\[,])mode=([\w-]+)")
_CSV_UNITS = {"B": "bytes", "%": "fraction", "x": "ratio"}
_CSV_PREFIXES = {"Stages": "stage ", "Own figures": "own "}  # these names are the user's, and could clash
CsvRow = dict[str, float | str | None]


@dataclass(frozen=True)
class ScorecardEntry:
    """One value of one case. In markdown, `group` is the table that it belongs to."""

    group: str
    name: str
    value: float | str | None
    unit: str = ""

    def __str__(self) -> str:
        if isinstance(self.value, (int, float)):
            return show(self.value, self.unit)
        return self.value or ""


def stage_shares(series: Series) -> list[tuple[str, float, float]]:
    """Return the name, the microseconds and the share of the call for each stage, and for the rest of the call."""
    if not series.stages_us:
        return []
    stages = [(name, statistics.geometric_mean(times)) for name, times in series.stages_us.items()]
    staged_us = sum(time_us for _, time_us in stages)
    total_us = max(series.latency_us, staged_us)
    stages.append(("the rest", total_us - staged_us))
    return [(name, time_us, time_us / total_us) for name, time_us in stages]


def _speed(case: CaseResult, now: Measurement) -> Iterator[ScorecardEntry]:
    """Yield the case's times, what compiling gains and costs, and the times of its stages."""
    yield ScorecardEntry("Compiling", "compiled", now.compiled_share, "%")
    if now.timing is None:
        return
    times = now.timing.subject
    items = now.about.items if now.about else None
    yield ScorecardEntry("Speed", "mean", times.mean_us, "us")
    for name, percent in (("median", 50), ("p95", 95), ("min", 0), ("max", 100)):
        yield ScorecardEntry("Speed", name, times.percentile(percent), "us")
    yield ScorecardEntry("Speed", "calls/s", 1e6 / max(times.mean_us, 1e-3))
    if items:
        yield ScorecardEntry("Speed", "per item", times.mean_us / items, "us")
        yield ScorecardEntry("Speed", "items/s", items * 1e6 / max(times.mean_us, 1e-3))
    if now.timing.eager and now.compile_cost:
        yield ScorecardEntry("Compiling", "eager", now.timing.eager.latency_us, "us")
        yield ScorecardEntry("Compiling", "speedup", now.timing.eager.latency_us / times.latency_us, "x")
        yield ScorecardEntry("Compiling", "compile time", now.compile_cost.time_s * 1e6, "us")
        yield ScorecardEntry("Compiling", "cache", "cold" if now.compile_cost.cold else "on")
        calls = view.break_even(case)
        yield ScorecardEntry("Compiling", "calls to break even", "never" if calls is None else calls)
    for name, time_us, share in stage_shares(times):
        yield ScorecardEntry("Stages", name, time_us, "us")
        yield ScorecardEntry("Stages", f"{name}, share", share, "%")
        runs = times.stage_runs.get(name, 1)
        if runs > 1:
            yield ScorecardEntry("Stages", f"{name}, per step", time_us / runs, "us")


def _size(now: Measurement, about: About) -> Iterator[ScorecardEntry]:
    """Yield the case's parameters, FLOPs and memory, the user's own figures, and a summary of its first output."""
    yield ScorecardEntry("Size", "parameters", about.parameters)
    yield ScorecardEntry("Size", "trainable", about.trainable_parameters)
    if now.flops:
        yield ScorecardEntry("Size", "GFLOPs", now.flops.per_call / 1e9)
        yield ScorecardEntry("Size", "operators without a FLOP count", ", ".join(now.flops.uncounted) or None)
    if now.memory:
        yield ScorecardEntry("Size", "peak allocated", now.memory.peak_bytes, "B")
    if now.profile and Trait.TORCH_KERNELS in now.traits:
        yield ScorecardEntry("Size", "peak reserved", now.profile.reserved_bytes, "B")
    if now.compile_cost and now.compile_cost.load_s is not None:
        yield ScorecardEntry("Size", "package size", now.compile_cost.package_bytes, "B")
        yield ScorecardEntry("Size", "load time", now.compile_cost.load_s * 1e6, "us")
    if now.kernels and Trait.TORCH_KERNELS not in now.traits:
        yield ScorecardEntry("Size", "nodes", now.kernels.per_call or None)
    for name, metric in (now.custom or {}).items():
        yield ScorecardEntry("Own figures", name, metric.value, metric.unit)
    for check, figures in now.plugins.items():
        for name, metric in figures.metrics.items():
            yield ScorecardEntry("Own figures", f"{check}: {name}", metric.value, metric.unit)
    for name, fact in about.info.items():
        yield ScorecardEntry("Own figures", name, fact)
    for output in about.outputs[:1]:
        yield ScorecardEntry("Output", "output", f"{output.path}: {output.dtype}{list(output.shape)}")
        yield ScorecardEntry("Output", "finite", "yes" if output.finite else "NO")
        yield ScorecardEntry("Output", "output mean", output.mean)
        yield ScorecardEntry("Output", "output std", output.std)


def _profile(side: str, profile: Profile | None) -> Iterator[ScorecardEntry]:
    """Yield the figures of one build under the profiler. Without a profile, their values are None."""
    for name, field, unit in (
        ("device time", "device_us", "us"),
        ("wall time", "wall_us", "us"),
        ("host self time", "host_self_us", "us"),
        ("launches", "launches", ""),
        ("events", "events", ""),
        ("peak memory", "peak_bytes", "B"),
    ):
        yield ScorecardEntry("Under the profiler", f"{name}, {side}", getattr(profile, field, None), unit)


def entries(case: CaseResult) -> list[ScorecardEntry]:
    """Return all of a case's entries that have a value."""
    now = case.measurement
    if now is None:
        return []
    found = [*_speed(case, now), *_size(now, now.about or About())]
    eager, compiled = now.eager_profile, now.profile
    if not now.compile_cost:  # an eager-only case has a single profile
        eager, compiled = now.profile, None
    elif Trait.TORCH_KERNELS not in now.traits:  # torch's profiler sees only the edge of another runtime
        compiled = None
    for side_by_side in zip(_profile("eager", eager), _profile("compiled", compiled), strict=True):
        found += side_by_side
    return [entry for entry in found if entry.value is not None]


def best_modes(results: Results) -> Iterator[tuple[str, str, CaseResult]]:
    """Yield the name, the fastest correct mode and its case, for each set of cases that differ only in `mode`."""
    grids: dict[tuple[str, str], list[tuple[float, str, CaseResult]]] = {}
    for case in results.cases:
        match = _MODE.search(case.id)
        if match and case.measurement and case.measurement.timing:
            grid = (_MODE.sub("mode=*", case.id), case.runner)
            grids.setdefault(grid, []).append((case.measurement.timing.subject.latency_us, match[1], case))
    for (name, _), members in grids.items():
        correct = [(latency_us, mode, case) for latency_us, mode, case in members if not case.wrong]
        if len(members) > 1 and correct:
            _, mode, case = min(correct, key=lambda member: member[0])
            yield name, mode, case


def render_markdown(results: Results) -> str:
    """Return the scorecard as one table for each group of entries, with a row for each case."""
    tables: dict[str, list[tuple[CaseResult, dict[str, str]]]] = {}
    columns: dict[str, list[str]] = {}
    for case in results.cases:
        rows: dict[str, dict[str, str]] = {"Speed": {"verdict": case.verdict}}
        for entry in entries(case):
            rows.setdefault(entry.group, {})[entry.name] = str(entry)
        for group, cells in rows.items():
            tables.setdefault(group, []).append((case, cells))
            names = columns.setdefault(group, [])
            names += [name for name in cells if name not in names]
    best = []
    for name, mode, case in best_modes(results):
        cells = {entry.name: str(entry) for entry in entries(case) if entry.group in ("Speed", "Compiling")}
        best.append((name, mode, case, cells))
    return template("scorecard.md.j2").render(results=results, tables=tables, columns=columns, best=best)


def _csv_row(case: CaseResult) -> CsvRow:
    """Return a case's values by column. A column's name includes its unit."""
    row: CsvRow = {"case": case.id, "runner": case.runner, "verdict": case.verdict}
    for entry in entries(case):
        column = _CSV_PREFIXES.get(entry.group, "") + entry.name
        if entry.unit:
            column += f" ({_CSV_UNITS.get(entry.unit, entry.unit)})"
        row[column] = significant(entry.value, 9) if isinstance(entry.value, float) else entry.value
    return row


def _csv_cell(value: float | str | None) -> float | str | None:
    return for_spreadsheet(value) if isinstance(value, str) else value


def render_csv(results: Results) -> str:
    """Return the scorecard as one table, with a row for each case."""
    best = {id(case) for _, _, case in best_modes(results)}
    rows = []
    columns: CsvRow = dict.fromkeys(("case", "runner", "verdict"))  # only its keys are used, in order
    for case in results.cases:
        row = _csv_row(case)
        if id(case) in best:
            row["best mode"] = "yes"
        rows.append(row)
        columns |= row
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, columns))
    for row in rows:
        writer.writerow(_csv_cell(row.get(column)) for column in columns)
    return text.getvalue()
