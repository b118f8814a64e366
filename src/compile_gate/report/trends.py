"""Renders the reports of `history`: a short table, a page of plots, and CSV."""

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
    """Return the change between two points: relative, or absolute if the first is zero."""
    if not old.value:
        return f"{new.value:+g}"
    return show_change((new.value - old.value) / abs(old.value))


def _step_size(step: tuple[Point, Point]) -> float:
    old, new = step
    return abs(new.value - old.value)


def _describe_commit(point: Point) -> str:
    return f"{point.revision.commit[:8]} {one_line(point.revision.subject, 60)}".strip() or "a results file"


def remark(trend: Trend) -> str:
    """Return a remark on a figure that crept up in many small steps, or else on its largest step."""
    if trend.creep:
        start, step_count = trend.creep
        latest = next(point for point in reversed(trend.points) if not point.measured)
        return f"creep: {change(start, latest)} in {plural(step_count, 'step')} since {start.revision.commit[:8]}"
    if not trend.steps:
        return ""
    old, new = max(trend.steps, key=_step_size)
    text = f"{change(old, new)} in {_describe_commit(new)}"
    if old.torch != new.torch:
        text += f" (torch {new.torch})"
    return text


def _urgency(trend: Trend) -> tuple[bool, float]:
    """Return a sort key that puts creeping figures first, and then those that got worse by most."""
    first, last = trend.points[0].value, trend.points[-1].value
    loss = first - last if trend.higher_is_better else last - first
    return not trend.creep, -loss / (abs(first) or 1)


def _has_moved(trend: Trend) -> bool:
    return len({point.value for point in trend.points}) > 1


def lines(history: History) -> Iterator[str]:
    """Yield the report for a terminal: a table of the figures that moved."""
    for note in history.notes:
        yield f"note: {note}"
    moved = sorted(filter(_has_moved, history.trends), key=_urgency)
    several_runners = len({trend.runner for trend in history.trends}) > 1
    rows = [("case", "figure", "first", "now", "change", "creep, or the largest step")]
    for trend in moved[:_ROWS]:
        case = f"{trend.case} on {trend.runner}" if several_runners else trend.case
        first, last = trend.points[0], trend.points[-1]
        values = show(first.value, trend.unit), show(last.value, trend.unit)
        rows.append((case, trend.figure, *values, change(first, last), remark(trend)))
    yield from plain.table(rows)
    cases = plural(len({(trend.runner, trend.case) for trend in history.trends}), "case")
    summary = f"{cases} over {plural(history.revisions, 'commit')}: {len(moved)} of {len(history.trends)} figures moved"
    if len(moved) > _ROWS:
        summary += f"; the {_ROWS} worst are shown, and --html and --csv have all"
    yield f"{summary}."


def render_csv(history: History) -> str:
    """Return a row for each point of each figure."""
    text = io.StringIO()
    writer = csv.writer(text)
    escaped = functools.cache(for_spreadsheet)  # the same commits recur for every figure
    writer.writerow(("runner", "case", "figure", "unit", "value", "commit", "date", "subject", "torch", "from"))
    for trend in history.trends:
        names = [escaped(name) for name in (trend.runner, trend.case, trend.figure, trend.unit)]
        for revision, value, torch, measured in trend.points:
            source = "results" if measured else "baseline"
            commit, subject = escaped(revision.commit), escaped(revision.subject)
            writer.writerow((*names, value, commit, revision.date, subject, escaped(torch), source))
    return text.getvalue()


@dataclass(frozen=True)
class Plot:
    """One figure over time, in the coordinates of its SVG."""

    path: str
    marks: list[tuple[float, float, Point, str]]  # x, y, the point and its tooltip
    upgrades: list[tuple[float, str]]  # x, and the new version of torch
    low: float
    high: float


def _step_path(heights: dict[int, int]) -> str:
    """Return the SVG path of a line that keeps each height until the next, and then runs to the right edge."""
    if not heights:
        return ""
    (first_x, first_y), *corners = heights.items()
    steps = "".join(f"H{x}V{y}" for x, y in corners)
    return f"M{first_x} {first_y}{steps}H{WIDTH}"


def _plot(trend: Trend, revisions: int) -> Plot:
    """Return the plot of one figure over this many revisions."""
    points = trend.points
    low = min(point.value for point in points)
    high = max(point.value for point in points)
    value_range = max(high - low, _LEAST_RANGE * abs(high)) or 1

    def position(point: Point) -> tuple[int, int]:
        height = (point.value - low) / value_range
        return round(WIDTH * point.revision.place / max(1, revisions - 1)), round(HEIGHT * (1 - height))

    def mark(point: Point, moved: str) -> tuple[float, float, Point, str]:
        tooltip = f"{show(point.value, trend.unit)}{moved} · {point.revision.date} {_describe_commit(point)}"
        return *position(point), point, tooltip

    steps = list(itertools.pairwise(points))
    marks = [mark(points[0], "")]
    for old, new in sorted(steps, key=_step_size, reverse=True)[:_MARKED]:
        marks.append(mark(new, f" ({change(old, new)})"))
    upgrades = [(position(new)[0], new.torch) for old, new in steps if old.torch != new.torch]
    heights = dict(position(point) for point in points if not point.measured)  # the last in each column of pixels
    return Plot(path=_step_path(heights), marks=marks, upgrades=list(upgrades[:_MARKED]), low=low, high=high)


def render_html(history: History) -> str:
    """Return the page of plots, with the most urgent case first."""
    by_case = itertools.groupby(history.trends, lambda trend: (trend.runner, trend.case))
    cases = [list(trends) for _, trends in by_case]
    return template("history.html.j2").render(
        history=history,
        cases=sorted(cases, key=lambda trends: min(map(_urgency, trends))),
        plot_of=lambda trend: _plot(trend, history.revisions),
        remark=remark,
        width=WIDTH,
        height=HEIGHT,
    )
