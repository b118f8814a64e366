"""Chooses the next commit of a bisection, and classifies a commit from its results."""

from collections.abc import Mapping, Sequence
from typing import Literal

from compile_gate.schema.results import CaseResult

Standing = Literal["good", "bad", "unsure", "cannot run"]


def worse_checks(result: CaseResult) -> set[str]:
    """Return the checks that failed, leaving out failures that another failure caused."""
    return {finding.check for finding in result.findings if finding.severity == "fail" and not finding.caused_by}


def standing(results: Sequence[CaseResult | None], wanted: frozenset[str]) -> Standing:
    """Classify a commit from the results of its cases, in which None is a case that could not be run.

    A commit is good only if every `wanted` check was measured and compared with the GOOD commit.
    """
    ran = [result for result in results if result]
    # A case whose build failed has no measurement, and needs no comparison to make the commit bad.
    compared = [result for result in ran if result.reference or not result.measurement]
    if any(map(worse_checks, compared)):
        return "bad"
    for result in results:
        if result not in compared or not result or result.errors or not result.measurement:
            return "cannot run"
        unmeasured = {status.check for status in result.checks if status.status == "not_measured"}
        if unmeasured & wanted:
            return "cannot run"
    for result in compared:
        if any(figure.status == "inconclusive" for figure in result.figures):
            return "unsure"
    return "good"


class Candidates:
    """The commits that may still be the first bad one.

    `parents` maps each commit to its parents. It must list parents before their children, and end with the BAD commit.
    """

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        self._bits = {commit: 1 << number for number, commit in enumerate(parents)}
        self._ancestry: dict[str, int] = {}  # for each commit, a bit mask of itself and its ancestors
        for commit, commit_parents in parents.items():
            self._ancestry[commit] = self._bits[commit]
            for parent in commit_parents:
                self._ancestry[commit] |= self._ancestry.get(parent, 0)
        self.earliest_bad = list(parents)[-1]
        self._left = self._ancestry[self.earliest_bad]
        self._skipped: set[str] = set()

    @property
    def left(self) -> list[str]:
        """Return the remaining candidates, oldest first."""
        return [commit for commit, bit in self._bits.items() if bit & self._left]

    def next(self) -> str | None:
        """Return the untried commit that comes closest to halving the candidates, or None if there is none."""
        untried = (commit for commit in self.left if commit != self.earliest_bad and commit not in self._skipped)
        half = self._left.bit_count() / 2

        def distance_from_half(commit: str) -> float:
            left_if_bad = self._ancestry[commit] & self._left
            return abs(left_if_bad.bit_count() - half)

        return min(untried, key=distance_from_half, default=None)

    def learn(self, commit: str, found: Standing) -> None:
        """Narrow the candidates by one commit's outcome. A commit that is neither good nor bad is skipped."""
        if found == "good":
            self._left &= ~self._ancestry[commit]
        elif found == "bad":
            self._left &= self._ancestry[commit]
            self.earliest_bad = commit
        else:
            self._skipped.add(commit)
