"""Splits a case by rank so that each rank is checked by itself, and merges the results."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from compile_gate.checks.registry import TIMED
from compile_gate.checks.shared.context import CheckContext
from compile_gate.schema.measurement import by_rank
from compile_gate.schema.results import CheckStatus, Failure, Figure, Finding
from compile_gate.text.wording import capital, name_ranks
from compile_gate.verdict import causes

_CASE_WIDE_CHECKS = frozenset({*TIMED, "baseline"})
_STATUSES = ("better", "new", "unchanged", "inconclusive", "worse")


def context_by_rank(context: CheckContext) -> Iterator[CheckContext]:
    """Yield a context for each rank. A rank that the baseline lacks is compared with the baseline's rank 0.

    Every rank gets the times of the whole case, since a faster call may offset a rise in its other costs.
    """
    earlier = by_rank(context.before) if context.before else []
    for rank, now in enumerate(by_rank(context.now)):
        before = None
        if earlier:
            own = earlier[rank] if rank < len(earlier) else dataclasses.replace(earlier[0], outputs=None)
            before = dataclasses.replace(own, timing=earlier[0].timing)
        now = dataclasses.replace(now, timing=context.now.timing, other_graphs=context.now.other_graphs)
        yield dataclasses.replace(context, now=now, before=before)


def _with_ranks(by_rank_number: dict[int, Finding], rank_count: int) -> Finding:
    """Return the first rank's finding, labelled with all ranks that have it."""
    first = next(iter(by_rank_number.values()))
    if first.check in _CASE_WIDE_CHECKS or first.ranks:
        return first
    ranks = tuple(by_rank_number)
    message = f"{capital(name_ranks(list(ranks), rank_count))}: {first.message}"
    return dataclasses.replace(first, message=message, ranks=ranks)


def merged_findings(by_ranks: Sequence[Sequence[Finding]]) -> tuple[Finding, ...]:
    """Return the findings of all ranks. Those with the same topic and line are merged, in the first rank's words."""
    alike: dict[object, dict[int, Finding]] = defaultdict(dict)
    for rank, findings in enumerate(by_ranks):
        occurrences: Counter[object] = Counter()  # a rank's own findings are never merged with each other
        for finding in findings:
            if rank > 0 and finding.check in _CASE_WIDE_CHECKS:
                continue
            key = (finding.topic, finding.severity, finding.location, finding.caused_by)
            alike[key, occurrences[key]][rank] = finding
            occurrences[key] += 1
    merged = [_with_ranks(found, len(by_ranks)) for found in alike.values()]
    return tuple(causes.most_urgent_first(merged))


def merged_errors(by_ranks: Sequence[Sequence[Failure]]) -> tuple[Failure, ...]:
    """Return each distinct error once, prefixed with the ranks that had it."""
    alike: dict[Failure, list[int]] = defaultdict(list)
    for rank, errors in enumerate(by_ranks):
        for error in errors:
            alike[error].append(rank)
    return tuple(
        dataclasses.replace(error, message=f"{capital(name_ranks(ranks, len(by_ranks)))}: {error.message}")
        for error, ranks in alike.items()
    )


def worst_figures(by_ranks: Sequence[Sequence[Figure]]) -> tuple[Figure, ...]:
    """Return each figure from the rank with the worst status, and among those with the largest value."""
    rows: dict[tuple[str, str], list[Figure]] = defaultdict(list)
    for figures in by_ranks:
        for figure in figures:
            rows[figure.check, figure.name].append(figure)
    return tuple(max(row, key=lambda figure: (_STATUSES.index(figure.status), figure.now)) for row in rows.values())


def weakest_statuses(by_ranks: Sequence[Sequence[CheckStatus]]) -> tuple[CheckStatus, ...]:
    """Return one status for each check: `not_measured` if any rank has that, or else `judged` if any rank has that."""

    def precedence(status: CheckStatus) -> tuple[bool, bool, bool]:
        return status.status == "not_measured", status.status == "judged", bool(status.reason)

    return tuple(max(of_all_ranks, key=precedence) for of_all_ranks in zip(*by_ranks, strict=True))
