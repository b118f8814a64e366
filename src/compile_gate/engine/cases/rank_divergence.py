"""The first point at which two ranks part, in their graphs or in their collectives."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from compile_gate.schema.measurement import Event, RankDivergence
from compile_gate.schema.protocol import Issued
from compile_gate.text.quantities import show

T = TypeVar("T")


def _parting(ranks: tuple[int, int], steps: tuple[Sequence[Event], Sequence[Event]], index: int) -> RankDivergence:
    """The rank that goes out of its way comes first: the one whose step is at a line that the other never has."""
    ours, theirs = (each[index] if index < len(each) else None for each in steps)
    if theirs and (ours is None or ours.location in {each.location for each in steps[1]}):
        return RankDivergence(ranks=ranks[::-1], steps=(theirs, ours))
    return RankDivergence(ranks=ranks, steps=(ours, theirs))


def _first_difference(ours: Sequence[T], theirs: Sequence[T], key: Callable[[T], object]) -> int | None:
    pairs = itertools.zip_longest(map(key, ours), map(key, theirs))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), None)


def of_graphs(outlines: Sequence[Sequence[Event]]) -> RankDivergence | None:
    for rank, outline in enumerate(outlines):
        if (index := _first_difference(outline, outlines[0], lambda each: each)) is not None:
            return _parting((rank, 0), (outline, outlines[0]), index)
    return None


def _with_size(issued: Issued) -> Event:
    return dataclasses.replace(issued.event, details=(show(issued.size_bytes, "B"),) if issued.size_bytes else ())


def of_collectives(journals: Sequence[Sequence[Issued]], finished: Collection[int] = ()) -> RankDivergence | None:
    """Within each process group. A rank that has issued fewer is only behind, unless it has `finished`."""
    groups: dict[tuple[str, tuple[int, ...]], dict[int, list[Issued]]] = defaultdict(lambda: defaultdict(list))
    for rank, journal in enumerate(journals):
        for issued in journal:
            groups[issued.group, issued.ranks][rank].append(issued)
    for (_, members), by_rank in groups.items():
        ahead = max(members, key=lambda rank: len(by_rank[rank]))
        for rank in members:
            ours, theirs = by_rank[rank], by_rank[ahead]
            index = _first_difference(ours, theirs, lambda each: (each.event.kind, each.size_bytes))
            if index is None or (index == len(ours) and rank not in finished):
                continue
            # An extra one pairs off with the next of its kind and size, so the lines may have parted earlier.
            by_line = _first_difference(ours[:index], theirs[:index], lambda each: each.event.location)
            steps = ([_with_size(each) for each in ours], [_with_size(each) for each in theirs])
            return _parting((rank, ahead), steps, index if by_line is None else by_line)
    return None
