"""The reports of `history`: a short table, a page of plots, and CSV."""

import csv
import functools
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from compile_gate.report import plain
from compile_gate.report.templating import template
from compile_gate.report.text import for_spreadsheet, one_line
from compile_gate.schema.history import History, Point, Trend
from compile_gate.text.quantities import show, show_change
from compile_gate.text.wording import plural

_ROWS = 30
WIDTH, HEIGHT = 300, 70
_LEAST_RANGE = 0.2  # of a plot's values, so that a tiny step looks tiny
_MARKED = 40  # in a plot with more steps, only the largest get a mark with their commit


def change(old: Point, new: Point) -> str:
    return show_change((new.value - old.value) / abs(old.value)) if old.value else f"{new.value:+g}"


def _size(step: tuple[Point, Point]) -> float:
    return abs(step[1].value - step[0].value)


def _name(point: Point) -> str:
    return f"{point.revision.commit[:8]} {one_line(point.revision.subject, 60)}".strip() or "a results file"


def remark(trend: Trend) -> str:
    if creep := trend.creep:
        latest = next(point for point in reversed(trend.points) if not point.measured)
        return f"creep: {change(creep[0], latest)} in {plural(creep[1], 'step')} since {creep[0].revision.commit[:8]}"
    if not (steps := trend.steps):
        return ""
    old, new = max(steps, key=_size)
    return f"{change(old, new)} in {_name(new)}" + (f" (torch {new.torch})" if old.torch != new.torch else "")


def _urgency(trend: Trend) -> tuple[bool, float]:
    first, last = trend.points[0].value, trend.points[-1].value
    worse = (first - last if trend.higher_is_better else last - first) / (abs(first) or 1)
    return not trend.creep, -worse


def lines(history: History) -> Iterator[str]:
    yield from (f"note: {note}" for note in history.notes)
    moved = sorted((each for each in history.trends if len({point.value for point in each.points}) > 1), key=_urgency)
    several = len({each.runner for each in history.trends}) > 1
    rows = [
        (
            f"{each.case} on {each.runner}" if several else each.case,
            each.figure,
            *(show(point.value, each.unit) for point in (each.points[0], each.points[-1])),
            change(each.points[0], each.points[-1]),
            remark(each),
        )
        for each in moved[:_ROWS]
    ]
    yield from plain.table([("case", "figure", "first", "now", "change", "creep, or the largest step"), *rows])
    cases = plural(len({(each.runner, each.case) for each in history.trends}), "case")
    more = f"; the {_ROWS} worst are shown, and --html and --csv have all" if moved[_ROWS:] else ""
    commits = plural(history.revisions, "commit")
    yield f"{cases} over {commits}: {len(moved)} of {len(history.trends)} figures moved{more}."


def render_csv(history: History) -> str:
    writer, text = csv.writer(file := io.StringIO()), functools.cache(for_spreadsheet)
    writer.writerow(("runner", "case", "figure", "unit", "value", "commit", "date", "subject", "torch", "from"))
    for trend in history.trends:
        names = [text(each) for each in (trend.runner, trend.case, trend.figure, trend.unit)]
        writer.writerows(
            (
                *names,
                value,
                text(at.commit),
                at.date,
                text(at.subject),
                text(torch),
                "results" if measured else "baseline",
            )
            for at, value, torch, measured in trend.points
        )
    return file.getvalue()


@dataclass(frozen=True)
class Plot:
    path: str
    marks: list[tuple[float, float, Point, str]]  # with what to say of each
    upgrades: list[tuple[float, str]]
    low: float
    high: float


def _plot(trend: Trend, revisions: int) -> Plot:
    points = trend.points
    low, high = min(each.value for each in points), max(each.value for each in points)

    def at(point: Point) -> tuple[float, float]:
        height = (point.value - low) / (max(high - low, _LEAST_RANGE * abs(high)) or 1)
        return round(WIDTH * point.revision.place / max(1, revisions - 1)), round(HEIGHT * (1 - height))

    corners = dict(at(point) for point in points if not point.measured)  # the last of each column of pixels
    path = "".join(f"H{x}V{y}" if number else f"M{x} {y}" for number, (x, y) in enumerate(corners.items()))
    steps = sorted(itertools.pairwise(points), key=_size, reverse=True)[:_MARKED]
    named = [(points[0], ""), *((new, f" ({change(old, new)})") for old, new in steps)]
    return Plot(
        path=path and f"{path}H{WIDTH}",
        marks=[
            (*at(point), point, f"{show(point.value, trend.unit)}{moved} · {point.revision.date} {_name(point)}")
            for point, moved in named
        ],
        upgrades=[(at(new)[0], new.torch) for old, new in itertools.pairwise(points) if old.torch != new.torch][
            :_MARKED
        ],
        low=low,
        high=high,
    )


def render_html(history: History) -> str:
    cases = [list(group) for _, group in itertools.groupby(history.trends, lambda each: (each.runner, each.case))]
    return template("history.html.j2").render(
        history=history,
        cases=sorted(cases, key=lambda trends: min(map(_urgency, trends))),
        plot_of=lambda trend: _plot(trend, history.revisions),
        remark=remark,
        width=WIDTH,
        height=HEIGHT,
    )
