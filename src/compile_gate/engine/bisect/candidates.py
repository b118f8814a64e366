"""Which commit of a bisection to try next, and what one trial says of its commit."""

from collections.abc import Mapping, Sequence
from typing import Literal

from compile_gate.schema.results import CaseResult

Standing = Literal["good", "bad", "unsure", "cannot run"]


def worse_checks(result: CaseResult) -> set[str]:
    return {each.check for each in result.findings if each.severity == "fail" and not each.caused_by}


def standing(results: Sequence[CaseResult | None], wanted: frozenset[str]) -> Standing:
    """A commit is good only if the `wanted` checks were judged beside GOOD. None is a case that could not be tried."""
    compared = [each for each in results if each and (each.reference or not each.measurement)]
    if any(map(worse_checks, compared)):
        return "bad"
    for result in results:
        if result not in compared or not result or result.errors or not result.measurement:
            return "cannot run"
        if any(each.check in wanted and each.status == "not_measured" for each in result.checks):
            return "cannot run"
    figures = (figure for each in compared for figure in each.figures)
    return "unsure" if any(figure.status == "inconclusive" for figure in figures) else "good"


class Candidates:
    """The commits that may be the first bad one. `parents` has each commit after its own parents."""

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        self._bits = {commit: 1 << number for number, commit in enumerate(parents)}
        self._ancestry: dict[str, int] = {}  # each commit and all that come before it, as bits
        for commit, above in parents.items():
            self._ancestry[commit] = self._bits[commit]
            for parent in above:
                self._ancestry[commit] |= self._ancestry.get(parent, 0)
        self.earliest_bad = list(parents)[-1]
        self._left, self._skipped = self._ancestry[self.earliest_bad], set[str]()

    @property
    def left(self) -> list[str]:
        return [commit for commit, bit in self._bits.items() if bit & self._left]

    def next(self) -> str | None:
        """The commit that comes nearest to halving the suspects."""
        untried = (each for each in self.left if each != self.earliest_bad and each not in self._skipped)
        half = self._left.bit_count() / 2
        return min(untried, key=lambda each: abs((self._ancestry[each] & self._left).bit_count() - half), default=None)

    def learn(self, commit: str, found: Standing) -> None:
        if found == "good":
            self._left &= ~self._ancestry[commit]
        elif found == "bad":
            self._left, self.earliest_bad = self._left & self._ancestry[commit], commit
        else:
            self._skipped.add(commit)
