"""Finds how often a script calls each compiled callable once it runs steadily, for `explain`."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)

_MAX_CALLS = 100_000  # in one stretch, which is the calls between two compiles


@dataclass(frozen=True)
class _LoggedCall(Generic[T]):
    seconds: float
    target: T
    grad: bool


def _typicality(stretch: list[_LoggedCall[Any]]) -> tuple[bool, int]:
    """Return a sort key for how typical a stretch is of the script's step: training first, and then the longest."""
    trains = sum(call.grad for call in stretch) > 2
    return trains, len(stretch)


class StepLog(Generic[T]):
    """Records when compiled callables are called, and keeps the most typical stretch without a compile."""

    def __init__(self) -> None:
        self._best: list[_LoggedCall[T]] = []
        self._current: list[_LoggedCall[T]] = []

    def add(self, seconds: float, target: T, grad: bool) -> None:
        if len(self._current) < _MAX_CALLS:
            self._current.append(_LoggedCall(seconds, target, grad))

    def note_compile(self) -> None:
        """End the stretch before the latest call, which compiled."""
        self._best = max(self._best, self._current[:-1], key=_typicality)
        self._current = []

    def calls_per_second(self) -> dict[T, float]:
        """Return the rate of each callable over the later steps, or nothing if the script made too few steps.

        The callable whose calls span the most time is taken to mark the steps. The first half of its calls is left
        out, since the backward still compiles in the first step.
        """
        stretch = max(self._best, self._current, key=_typicality)
        times: dict[T, list[float]] = defaultdict(list)
        for call in stretch:
            times[call.target].append(call.seconds)
        spans = [(marks[len(marks) // 2], marks[-1]) for marks in times.values() if len(marks) > 2]
        if not spans:
            return {}
        start, end = max(spans, key=lambda span: span[1] - span[0])
        counts = Counter(call.target for call in stretch if start <= call.seconds < end)
        return {target: count / (end - start) for target, count in counts.items()}
