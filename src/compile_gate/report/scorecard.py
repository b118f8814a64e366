"""The scorecard: what each case costs, without judging it. A row per case, as markdown and as CSV."""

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
from compile_gate.text.quantities import show, significant

_MODE = re.compile(r"(?<=[\[,])mode=([\w-]+)")
_CSV_UNITS = {"B": "bytes", "%": "fraction", "x": "ratio"}


@dataclass(frozen=True)
class ScorecardEntry:
    """`group` is the table that it stands in, in markdown."""

    group: str
    name: str
    value: float | str | None
    unit: str = ""

    def __str__(self) -> str:
        return show(self.value, self.unit) if isinstance(self.value, (int, float)) else self.value or ""


def stage_shares(series: Series) -> list[tuple[str, float, float]]:
    """Each stage, and the rest, as (name, microseconds per call, share of the call)."""
    times = {name: statistics.geometric_mean(values) for name, values in series.stages_us.items()}
    total = max(series.latency_us, sum(times.values()))
    parts = [*times.items(), ("the rest", total - sum(times.values()))] if times else []
    return [(name, time_us, time_us / total) for name, time_us in parts]


def _speed(case: CaseResult, now: Measurement) -> Iterator[ScorecardEntry]:
    yield ScorecardEntry("Compiling", "compiled", now.compiled_share, "%")
    if now.timing is None:
        return
    times, items = now.timing.subject, now.about.items if now.about else None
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
        yield ScorecardEntry(
            "Compiling", "calls to break even", "never" if (calls := view.break_even(case)) is None else calls
        )
    for name, time_us, share in stage_shares(times):
        yield ScorecardEntry("Stages", name, time_us, "us")
        yield ScorecardEntry("Stages", f"{name}, share", share, "%")
        if (runs := times.stage_runs.get(name, 1)) > 1:
            yield ScorecardEntry("Stages", f"{name}, per step", time_us / runs, "us")


def _size(now: Measurement, about: About) -> Iterator[ScorecardEntry]:
    yield ScorecardEntry("Size", "parameters", about.parameters)
    yield ScorecardEntry("Size", "trainable", about.trainable_parameters)
    if now.flops:
        yield ScorecardEntry("Size", "GFLOPs", now.flops.per_call / 1e9)
        yield ScorecardEntry("Size", "operators without a FLOP count", ", ".join(now.flops.uncounted) or None)
    yield ScorecardEntry("Size", "peak allocated", now.memory.peak_bytes if now.memory else None, "B")
    yield ScorecardEntry("Size", "peak reserved", now.profile.reserved_bytes if now.profile else None, "B")
    for name, metric in (now.custom or {}).items():
        yield ScorecardEntry("Own figures", name, metric.value, metric.unit)
    for name, fact in about.info.items():
        yield ScorecardEntry("Own figures", name, fact)
    for output in about.outputs[:1]:
        yield ScorecardEntry("Output", "output", f"{output.path}: {output.dtype}{list(output.shape)}")
        yield ScorecardEntry("Output", "finite", "yes" if output.finite else "NO")
        yield ScorecardEntry("Output", "output mean", output.mean)
        yield ScorecardEntry("Output", "output std", output.std)


def _profile(side: str, profile: Profile | None) -> Iterator[ScorecardEntry]:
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
    if (now := case.measurement) is None:
        return []
    eager, compiled = (now.eager_profile, now.profile) if now.compile_cost else (now.profile, None)
    profiles = zip(_profile("eager", eager), _profile("compiled", compiled), strict=True)
    found = (*_speed(case, now), *_size(now, now.about or About()), *(entry for pair in profiles for entry in pair))
    return [entry for entry in found if entry.value is not None]


def best_modes(results: Results) -> Iterator[tuple[str, str, CaseResult]]:
    """For each grid of modes: its name, and the mode and case that are fastest among those that are right."""
    grids: dict[tuple[str, str], list[tuple[float, str, CaseResult]]] = {}
    for case in results.cases:
        if (mode := _MODE.search(case.id)) and case.measurement and case.measurement.timing:
            latency_us = case.measurement.timing.subject.latency_us
            grids.setdefault((_MODE.sub("mode=*", case.id), case.runner), []).append((latency_us, mode[1], case))
    for (name, _), members in grids.items():
        if len(members) > 1 and (right := [member for member in members if not member[2].wrong]):
            yield name, *min(right, key=lambda member: member[0])[1:]


def render_markdown(results: Results) -> str:
    tables: dict[str, list[tuple[CaseResult, dict[str, str]]]] = {}
    for case in results.cases:
        rows: dict[str, dict[str, str]] = {"Speed": {"verdict": case.verdict}}
        for entry in entries(case):
            rows.setdefault(entry.group, {})[entry.name] = str(entry)
        for group, cells in rows.items():
            tables.setdefault(group, []).append((case, cells))
    best = [
        (name, mode, case, {entry.name: str(entry) for entry in entries(case) if entry.group in ("Speed", "Compiling")})
        for name, mode, case in best_modes(results)
    ]
    columns = {
        group: list(dict.fromkeys(name for _, cells in rows for name in cells)) for group, rows in tables.items()
    }
    return template("scorecard.md.j2").render(results=results, tables=tables, columns=columns, best=best)


def render_csv(results: Results) -> str:
    best = {id(case) for _, _, case in best_modes(results)}
    rows = []
    for case in results.cases:
        row: dict[str, float | str | None] = {"case": case.id, "runner": case.runner, "verdict": case.verdict}
        for entry in entries(case):
            prefix = {"Stages": "stage ", "Own figures": "own "}.get(entry.group, "")
            unit = f" ({_CSV_UNITS.get(entry.unit, entry.unit)})" if entry.unit else ""
            value = entry.value
            row[prefix + entry.name + unit] = significant(value, 9) if isinstance(value, float) else value
        rows.append(row | ({"best mode": "yes"} if id(case) in best else {}))
    columns = list(dict.fromkeys(["case", "runner", "verdict", *(name for row in rows for name in row)]))
    out = io.StringIO()
    header: dict[str, float | str | None] = dict(zip(columns, columns, strict=True))
    for line in ([row.get(name) for name in columns] for row in (header, *rows)):
        csv.writer(out).writerow(for_spreadsheet(value) if isinstance(value, str) else value for value in line)
    return out.getvalue()
