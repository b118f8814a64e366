"""Each figure of each case over time."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

# Creep: a figure is this much worse than at its best, and no single step made half of that.
_CREEP = 0.10


class HistoryEntry(NamedTuple):
    place: int  # in the order of the history
    commit: str
    date: str = ""
    subject: str = ""


class Point(NamedTuple):
    revision: HistoryEntry
    value: float
    torch: str
    measured: bool = False  # it is from a results file, and not from a baseline


@dataclass
class Trend:
    """`points` holds the first value, and each that differs from the one before or has another torch."""

    runner: str
    case: str
    figure: str
    unit: str = ""
    higher_is_better: bool = False
    points: list[Point] = field(default_factory=list)

    @property
    def steps(self) -> list[tuple[Point, Point]]:
        return [(old, new) for old, new in itertools.pairwise(self.points) if old.value != new.value]

    @property
    def creep(self) -> tuple[Point, int] | None:
        """The best point, and the number of accepted steps since. Results files are left out, since they are noisy."""
        accepted, sign = [point for point in self.points if not point.measured], -1 if self.higher_is_better else 1
        if len(accepted) < 3:
            return None
        values = [sign * point.value for point in accepted]
        best = values.index(min(values))
        rises = [new - old for old, new in itertools.pairwise(values[best:]) if new != old]
        total = values[-1] - values[best]
        creeps = total > _CREEP * abs(values[best]) and 2 * max(rises) < total
        return (accepted[best], len(rises)) if creeps else None


@dataclass(frozen=True)
class History:
    trends: list[Trend]
    revisions: int
    notes: list[str]
