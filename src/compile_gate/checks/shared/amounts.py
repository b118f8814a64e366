"""Compares a figure that repeats exactly with its baseline, within a tolerance and a floor, and with its budgets."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from compile_gate.checks.shared.context import CheckContext, Outcomes, StandIn
from compile_gate.schema.results import Figure, Finding, Status
from compile_gate.text.quantities import show, show_change
from compile_gate.text.wording import capital, quote

_DIFF_ROWS = 6


@dataclass(frozen=True)
class Amount:
    """One measured number, with its baseline value and its limits.

    A change counts if it exceeds both the relative `tolerance` and the absolute `floor`. `most` and `least` are
    budgets. With `stands_in_for_time`, the number is only a proxy for time, as a count of kernels is. Its rise is then
    yielded as a `StandIn`, which only warns if the call got faster or cheaper in another way.
    """

    check: str
    name: str
    now: float
    before: float | None
    tolerance: float
    floor: float
    unit: str = ""
    higher_is_better: bool = False
    most: float | None = None
    least: float | None = None
    stands_in_for_time: bool = False

    @property
    def status(self) -> Status:
        """Return how the number compares with the baseline's, ignoring budgets."""
        if self.before is None:
            return "new"
        rise = self.now - self.before
        if abs(rise) <= max(self.floor, self.tolerance * abs(self.before)) * (1 + 1e-9):
            return "unchanged"
        is_better = (rise > 0) == self.higher_is_better
        return "better" if is_better else "worse"

    @property
    def factor(self) -> float:
        """Return how many times worse the number is than the baseline's, dividing by no less than the floor.

        A rise within the floor is harmless, so a count that starts far below it must not look multiplied.
        """
        if self.before is None:
            return 1.0
        worse, better = self.now, self.before
        if self.higher_is_better:
            worse, better = better, worse
        better = max(better, self.floor)
        if not better:
            return math.inf
        return worse / better

    def moved(self) -> str:
        """Return a sentence that says how the number changed since the baseline."""
        assert self.before is not None
        verb = "rose" if self.now > self.before else "fell"
        text = f"{capital(self.name)} {verb} from {show(self.before, self.unit)} to {show(self.now, self.unit)}"
        if self.before:
            text += f" ({show_change((self.now - self.before) / abs(self.before))})"
        return f"{text}."

    def _missed_budgets(self) -> Iterator[float]:
        if self.most is not None and self.now > self.most:
            yield self.most
        if self.least is not None and self.now < self.least:
            yield self.least

    def _describe_limits(self) -> str:
        """Return the tolerance and the budgets, for the figure's row."""
        direction = "less" if self.higher_is_better else "more"
        limits = [f"{show(self.tolerance, '%')} {direction}"]
        if self.most is not None:
            limits.append(f"≤ {show(self.most, self.unit)}")
        if self.least is not None:
            limits.append(f"≥ {show(self.least, self.unit)}")
        return ", ".join(limits)

    def judge(self, context: CheckContext, *, excused: bool = False, **fields: Any) -> Outcomes:
        """Yield a finding for a regression and for each missed budget, and then the figure's row.

        `fields` go into the finding about the regression. With `excused`, a regression passes, but budgets still apply.
        """
        status = self.status
        if excused and status == "worse":
            status = "unchanged"
        if status == "worse":
            rise = context.finding(self.check, "regressed", self.moved(), subject=self.name, acceptable=True, **fields)
            yield StandIn(rise=rise, factor=self.factor) if self.stands_in_for_time else rise
        for budget in self._missed_budgets():
            status = "worse"
            yield over_budget(context, self.check, self.name, self.now, budget, self.unit)
        yield Figure(
            check=self.check,
            name=self.name,
            unit=self.unit,
            now=self.now,
            baseline=self.before,
            allowed=self._describe_limits(),
            status=status,
        )


def describe_missed_budget(name: str, now: float, budget: float, unit: str = "") -> str:
    """Return a sentence that says that a number is over its maximum, or under its minimum."""
    side = "over" if now >= budget else "under"
    return f"{capital(name)}: {show(now, unit)} is {side} the budget of {show(budget, unit)}."


def over_budget(
    context: CheckContext, check: str, name: str, now: float, budget: float, unit: str = "", **fields: Any
) -> Finding:
    """Return the finding for a number that misses its budget."""
    message = describe_missed_budget(name, now, budget, unit)
    return context.finding(check, "over_budget", message, subject=name, **fields)


def diff(before: Mapping[str, float], now: Mapping[str, float], unit: str = "") -> tuple[str, ...]:
    """Return a "name: before → now" line for each of the names whose amounts changed most."""

    def shown(value: float) -> str:
        return show(value, unit) if unit else f"{value:g}"

    moves = {name: now.get(name, 0) - before.get(name, 0) for name in before.keys() | now.keys()}
    ranked = sorted((name for name, move in moves.items() if move), key=lambda name: (-abs(moves[name]), name))
    rows = [f"{quote(name)}: {shown(before.get(name, 0))} → {shown(now.get(name, 0))}" for name in ranked[:_DIFF_ROWS]]
    if len(ranked) > _DIFF_ROWS:
        rows.append(f"and {len(ranked) - _DIFF_ROWS} more")
    return tuple(rows)
