"""The history of each figure of each case."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

# A figure creeps if it is this much worse than at its best, and no single step caused half of the change.
_MIN_CREEP = 0.10


class HistoryEntry(NamedTuple):
    """One commit in the history."""

    place: int  # its position in the history
    commit: str
    date: str = ""
    subject: str = ""


class Point(NamedTuple):
    """A figure's value at one commit."""

    revision: HistoryEntry
    value: float
    torch: str
    measured: bool = False  # the value is from a results file, and not from a baseline


@dataclass
class Trend:
    """One figure of one case over time.

    `points` holds the first value, and each later one whose value or torch version differs from the one before.
    """

    runner: str
    case: str
    figure: str
    unit: str = ""
    higher_is_better: bool = False
    points: list[Point] = field(default_factory=list)

    @property
    def steps(self) -> list[tuple[Point, Point]]:
        """The pairs of consecutive points between which the value changed."""
        return [(old, new) for old, new in itertools.pairwise(self.points) if old.value != new.value]

    @property
    def creep(self) -> tuple[Point, int] | None:
        """The best point and the number of accepted steps since then, or None if the figure does not creep.

        Points from results files are left out, since they are noisy.
        """
        accepted = [point for point in self.points if not point.measured]
        sign = -1 if self.higher_is_better else 1
        if len(accepted) < 3:
            return None
        values = [sign * point.value for point in accepted]
        best = values.index(min(values))
        rises = [new - old for old, new in itertools.pairwise(values[best:]) if new != old]
        total = values[-1] - values[best]
        has_worsened = total > _MIN_CREEP * abs(values[best])
        if has_worsened and 2 * max(rises) < total:
            return accepted[best], len(rises)
        return None


@dataclass(frozen=True)
class History:
    """The trends of all figures, and the number of revisions that were read."""

    trends: list[Trend]
    revisions: int
    notes: list[str]
