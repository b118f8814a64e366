"""Finds the first point at which two ranks diverge, in their graphs or in their collectives."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from compile_gate.schema.measurement import Event, RankDivergence
from compile_gate.schema.protocol import Issued
from compile_gate.text.quantities import show

T = TypeVar("T")


def _step_at(events: Sequence[Event], index: int) -> Event | None:
    """Return a rank's step at `index`, or None if it has fewer steps."""
    if index < len(events):
        return events[index]
    return None


def _divergence_at(
    ranks: tuple[int, int], steps: tuple[Sequence[Event], Sequence[Event]], index: int
) -> RankDivergence:
    """Return the divergence of two ranks at `index`, listing the deviating rank before the other.

    The first rank deviates if the second has no step there, or never reaches the first one's line. Otherwise the second
    does.
    """
    first_step = _step_at(steps[0], index)
    second_step = _step_at(steps[1], index)
    if second_step and (first_step is None or first_step.location in {event.location for event in steps[1]}):
        return RankDivergence(ranks=ranks[::-1], steps=(second_step, first_step))
    return RankDivergence(ranks=ranks, steps=(first_step, second_step))


def _first_difference(ours: Sequence[T], theirs: Sequence[T], key: Callable[[T], object]) -> int | None:
    """Return the first index at which the keys of two sequences differ, or None if they are the same."""
    pairs = itertools.zip_longest(map(key, ours), map(key, theirs))
    for index, (one, other) in enumerate(pairs):
        if one != other:
            return index
    return None


def of_graphs(outlines: Sequence[Sequence[Event]]) -> RankDivergence | None:
    """Return the first operator at which a rank's graphs differ from rank 0's, or None if all are the same.

    `outlines` has, for each rank, one event for each operator of its graphs.
    """
    for rank, outline in enumerate(outlines):
        index = _first_difference(outline, outlines[0], lambda event: event)
        if index is not None:
            return _divergence_at((rank, 0), (outline, outlines[0]), index)
    return None


def _with_size(issued: Issued) -> Event:
    """Return a collective's event, with its size as the only detail."""
    if not issued.size_bytes:
        return dataclasses.replace(issued.event, details=())
    return dataclasses.replace(issued.event, details=(show(issued.size_bytes, "B"),))


def of_collectives(journals: Sequence[Sequence[Issued]], finished: Collection[int] = ()) -> RankDivergence | None:
    """Return the first point at which ranks of one process group issue different collectives, if there is one.

    A rank that has issued fewer collectives than another is only behind, unless it is among the `finished`.
    """
    groups: dict[tuple[str, tuple[int, ...]], dict[int, list[Issued]]] = defaultdict(lambda: defaultdict(list))
    for rank, journal in enumerate(journals):
        for issued in journal:
            groups[issued.group, issued.ranks][rank].append(issued)
    for (_, members), by_rank in groups.items():
        ahead = max(members, key=lambda rank: len(by_rank[rank]))
        for rank in members:
            of_rank = by_rank[rank]
            of_leader = by_rank[ahead]
            index = _first_difference(
                of_rank, of_leader, lambda collective: (collective.event.kind, collective.size_bytes)
            )
            if index is None or (index == len(of_rank) and rank not in finished):
                continue
            # An extra collective pairs up with the next one of the same kind and size, so the source lines may have
            # diverged earlier.
            by_line = _first_difference(
                of_rank[:index], of_leader[:index], lambda collective: collective.event.location
            )
            steps = (
                [_with_size(collective) for collective in of_rank],
                [_with_size(collective) for collective in of_leader],
            )
            if by_line is not None:
                index = by_line
            return _divergence_at((rank, ahead), steps, index)
    return None
