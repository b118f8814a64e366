"""Puts a case's figures into words, as the rows of its tables."""

import dataclasses
from dataclasses import dataclass

from compile_gate.schema.results import CaseResult, Figure
from compile_gate.schema.timing import DEVICE_TIME, WALL_TIME
from compile_gate.text.quantities import show, show_change

_TOO_NOISY = "too noisy to judge on this runner"
# A time that moved by more than this and still counts as unchanged needs the reason beside it.
_NOTICEABLE_CHANGE = 0.1
# These checks average their counts over a workload's calls, so a count may have a fraction.
_COUNTED_PER_CALL = ("kernels", "host_work", "host_syncs", "collectives", "fallback", "graph_breaks")


@dataclass(frozen=True)
class Row:
    """One figure as text. `interval` and `detectable` say how precise a time is, and are empty for a count."""

    name: str
    baseline: str = ""
    now: str = ""
    change: str = ""
    allowed: str = ""
    interval: str = ""
    detectable: str = ""
    status: str = ""


def _value(figure: Figure, value: float) -> str:
    """Return a value with its unit. A count that has a fraction is labelled as an average."""
    text = show(value, figure.unit)
    if not figure.unit and figure.check in _COUNTED_PER_CALL and "." in text:
        return f"{text} per call"
    return text


def _change(figure: Figure) -> str:
    """Return the change since the baseline, with a remark if it is too noisy to judge."""
    if figure.baseline is None or figure.now == figure.baseline:
        return ""
    if not figure.baseline:
        return f"+{_value(figure, figure.now)}"
    change = (figure.now - figure.baseline) / abs(figure.baseline)
    could_be_noise = figure.detectable is not None and _NOTICEABLE_CHANGE < abs(change) < figure.detectable
    if figure.status == "inconclusive" or (figure.status == "unchanged" and could_be_noise):
        return f"{show_change(change)}, {_TOO_NOISY}"
    return show_change(change)


def _interval(figure: Figure) -> str:
    """Return the 95% confidence interval: of the value for a speedup, and of the change for a time."""
    if figure.low is None or figure.high is None:
        return ""
    if figure.unit == "x":
        return f"{show(figure.low, 'x')} to {show(figure.high, 'x')}"
    return f"{show_change(figure.low)} to {show_change(figure.high)}"


def row(figure: Figure) -> Row:
    """Return a figure as text."""
    return Row(
        name=figure.name,
        baseline="" if figure.baseline is None else _value(figure, figure.baseline),
        now=_value(figure, figure.now),
        change=_change(figure),
        allowed=figure.allowed,
        interval=_interval(figure),
        detectable="" if figure.detectable is None else show(figure.detectable, "%"),
        status=figure.status,
    )


def moved_rows(case: CaseResult) -> list[Row]:
    """Return the figures that moved. If any did, the times stand beside them."""
    moved = [figure for figure in case.figures if figure.status in ("worse", "better", "inconclusive")]
    if not moved:
        return []
    times = [figure for figure in case.figures if figure.name in (WALL_TIME, DEVICE_TIME) and figure.baseline]
    return [row(figure) for figure in case.figures if figure in moved or figure in times]


def named_row(case: CaseResult, name: str) -> Row:
    """Return the figure of this name, or an empty row."""
    return next((row(figure) for figure in case.figures if figure.name == name), Row(name))


def time_row(case: CaseResult) -> Row:
    """Return the wall time. If only the device time could be compared, the change is that one's, and says so."""
    wall, device = named_row(case, WALL_TIME), named_row(case, DEVICE_TIME)
    if wall.baseline or not device.baseline:
        return wall
    change = f"device time {device.change or 'unchanged'}"
    return dataclasses.replace(wall, change=change, interval=device.interval, detectable=device.detectable)


def timed_rows(case: CaseResult) -> list[Row]:
    """Return the times that were compared with a known precision. A speedup is a ratio, and is left out."""
    return [row(figure) for figure in case.figures if figure.detectable is not None and figure.unit != "x"]
