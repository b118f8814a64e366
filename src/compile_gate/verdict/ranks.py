"""Each rank is judged by itself. This divides the evidence, and joins what comes of it."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from compile_gate.checks.shared.context import CheckContext, Headline
from compile_gate.config.checks import TIMED
from compile_gate.schema.measurement import by_rank
from compile_gate.schema.results import CheckStatus, Failure, Figure, Finding
from compile_gate.text.wording import capital, name_ranks

_OF_THE_WHOLE_CASE = frozenset({*TIMED, "baseline"})
_SEVERITIES = ("fail", "warn", "info")
_STATUSES = ("better", "new", "unchanged", "inconclusive", "worse")
_NUMBER = re.compile(r"(`[^`]*`)|[-+]?\d[\d.,]*(?:e[-+]?\d+)?")  # but those in names


def evidence_by_rank(context: CheckContext) -> Iterator[CheckContext]:
    """Every rank gets the case's times, which may pay for its other costs. One that is new is held to rank 0."""
    earlier = by_rank(context.before) if context.before else []
    for rank, now in enumerate(by_rank(context.now)):
        before = None
        if earlier:
            own = earlier[rank] if rank < len(earlier) else dataclasses.replace(earlier[0], outputs=None)
            before = dataclasses.replace(own, timing=earlier[0].timing)
        now = dataclasses.replace(now, timing=context.now.timing, other_graphs=context.now.other_graphs)
        yield dataclasses.replace(context, now=now, before=before)


def merged_findings(by_ranks: Sequence[Sequence[Finding]]) -> tuple[Finding, ...]:
    """Findings that differ only in their numbers stand once, in the words of the first rank that has them."""
    alike: dict[object, dict[int, Finding]] = defaultdict(dict)
    for rank, findings in enumerate(by_ranks):
        for each in findings:
            if rank == 0 or each.check not in _OF_THE_WHOLE_CASE:
                key = (each.check, each.severity, each.location, each.caused_by, _NUMBER.sub(r"\1", each.message))
                alike[each if rank in alike.get(key, ()) else key].setdefault(rank, each)
    merged = []
    for found in alike.values():
        first = next(iter(found.values()))
        if first.check not in _OF_THE_WHOLE_CASE and not first.ranks:
            message = f"{capital(name_ranks(list(found), len(by_ranks)))}: {first.message}"
            first = dataclasses.replace(first, message=message, ranks=tuple(found))
        merged.append(first)
    return tuple(sorted(merged, key=lambda each: (each.caused_by is not None, _SEVERITIES.index(each.severity))))


def merged_errors(by_ranks: Sequence[Sequence[Failure]]) -> tuple[Failure, ...]:
    alike: dict[Failure, list[int]] = defaultdict(list)
    for rank, errors in enumerate(by_ranks):
        for error in errors:
            alike[error].append(rank)
    return tuple(
        dataclasses.replace(error, message=f"{capital(name_ranks(ranks, len(by_ranks)))}: {error.message}")
        for error, ranks in alike.items()
    )


def worst_figures(by_ranks: Sequence[Sequence[Figure]]) -> tuple[Figure, ...]:
    rows: dict[tuple[str, str], list[Figure]] = defaultdict(list)
    for figure in (figure for figures in by_ranks for figure in figures):
        rows[figure.check, figure.name].append(figure)
    return tuple(max(row, key=lambda each: (_STATUSES.index(each.status), each.now)) for row in rows.values())


def weakest_accounts(by_ranks: Sequence[Sequence[CheckStatus]]) -> tuple[CheckStatus, ...]:
    """A check counts as not measured if it was not on any one rank, and else as judged if it was on any."""
    return tuple(
        max(row, key=lambda each: (each.status == "not_measured", each.status == "judged", bool(each.reason)))
        for row in zip(*by_ranks, strict=True)
    )


def worst_headlines(headlines: Sequence[Headline]) -> list[Headline]:
    rows: dict[str, list[Headline]] = defaultdict(list)
    for headline in headlines:
        rows[headline.name].append(headline)
    return [max(row, key=lambda each: -each.value if each.higher_is_better else each.value) for row in rows.values()]
