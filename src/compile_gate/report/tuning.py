"""Renders the ranking of `explain --tune`: the line to write, a table, and the points of a plot."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from compile_gate.report import plain
from compile_gate.report.text import one_line
from compile_gate.schema.tuning import TunedWay, Tuning
from compile_gate.text.quantities import show
from compile_gate.text.wording import plural

# The plot's area within its SVG, whose size is 640 by 300.
LEFT, RIGHT, TOP, BOTTOM = 60, 620, 20, 260


def _eager(tuning: Tuning) -> TunedWay | None:
    return next((way for way in tuning.ranked if way.settings is None), None)


def _name(way: TunedWay) -> str:
    return way.settings.describe() if way.settings else "eager"


def _calls_to_break_even(way: TunedWay, eager: TunedWay) -> int | None:
    """Return after how many calls a way has saved as much time as it took to compile, or None if it never does."""
    saved_us = eager.latency_us - way.latency_us
    if saved_us <= 0:
        return None
    return math.ceil(min(way.compile_s * 1e6 / saved_us, 1e18))


def code_to_write(tuning: Tuning) -> str:
    """Return the code that compiles `model` in the best way, or "" if that is eager or there is none."""
    best = tuning.ranked[0] if tuning.ranked else None
    if best is None or best.settings is None:
        return ""
    keywords = best.settings.keywords()
    if not best.settings.blocks:
        return f"model = torch.compile({', '.join(['model', *keywords])})"
    lists = [re.sub(r"\.(\d+)", r"[\1]", f"model.{one_line(path)}".rstrip(".")) for path in best.block_lists]
    return "\n".join(f"for block in {blocks}:\n    block.compile({', '.join(keywords)})" for blocks in lists)


def answer(tuning: Tuning) -> str:
    """Return the sentences that say which way is best."""
    eager = _eager(tuning)
    if tuning.problem:
        return f"It was not tuned. {tuning.problem}"
    if eager is None or len(tuning.ranked) < 2:
        return "No way to compile it was measured and found right."
    best = tuning.ranked[0]
    if best is eager:
        return "Eager is best: no way to compile it that was measured is clearly faster. Leave it uncompiled."
    calls = plural(_calls_to_break_even(best, eager) or 0, "call")
    speedup = show(eager.latency_us / best.latency_us, "x")
    return (
        f"The best way has {speedup} eager's speed, and has paid after {calls}. Keep your other arguments, and write:"
    )


def rows(tuning: Tuning) -> list[tuple[str, ...]]:
    """Return the table of the ranked ways. The first row is the header."""
    table: list[tuple[str, ...]] = [("way", "call", "speedup", "compile time", "peak memory", "has paid after")]
    eager = _eager(tuning)
    for number, way in enumerate(tuning.ranked, 1):
        speedup = paid = compile_time = ""
        if eager and way is not eager:
            calls = _calls_to_break_even(way, eager)
            paid = "never" if calls is None else plural(calls, "call")
            speedup, compile_time = show(eager.latency_us / way.latency_us, "x"), show(way.compile_s * 1e6, "us")
        memory = "" if way.peak_bytes is None else show(way.peak_bytes, "B")
        table.append((f"{number}. {_name(way)}", show(way.latency_us, "us"), speedup, compile_time, memory, paid))
    return table


def unranked(tuning: Tuning) -> list[str]:
    return [f"Not ranked: {way.settings.describe()}. {way.reason}" for way in tuning.unranked]


@dataclass(frozen=True)
class TuningPlot:
    """Speedup against compile time. Each point is (x, y, rank, name), and each tick is (position, label)."""

    points: list[tuple[float, float, int, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    eager_y: float


def plot(tuning: Tuning) -> TuningPlot | None:
    """Return the plot of the ranked ways, or None if there is nothing to compare. Both axes begin at zero."""
    eager = _eager(tuning)
    if eager is None or len(tuning.ranked) < 2:
        return None
    most_s = 1.1 * max(way.compile_s for way in tuning.ranked) or 1.0
    most_speedup = 1.1 * max(eager.latency_us / way.latency_us for way in tuning.ranked)

    def x_of(seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * seconds / most_s, 1)

    def y_of(speedup: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * speedup / most_speedup, 1)

    points = []
    for number, way in enumerate(tuning.ranked, 1):
        points.append((x_of(way.compile_s), y_of(eager.latency_us / way.latency_us), number, _name(way)))
    shares = (0.0, 0.3, 0.6, 0.9)
    x_ticks = [(x_of(share * most_s), f"{share * most_s:.3g} s") for share in shares]
    y_ticks = [(y_of(share * most_speedup), f"{share * most_speedup:.2g}×") for share in shares]
    return TuningPlot(points, x_ticks, y_ticks, y_of(1))


def lines(tuning: Tuning) -> Iterator[str]:
    """Yield the ranking for a terminal."""
    yield ""
    yield "  How to compile it"
    if tuning.ranked:
        yield from plain.table(rows(tuning), "    ")
    for sentence in (*unranked(tuning), answer(tuning)):
        yield f"    {one_line(sentence)}"
    for line in code_to_write(tuning).splitlines():
        yield f"      {line}"
