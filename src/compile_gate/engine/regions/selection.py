"""Chooses which of a command's regions to replay, and on which ranks."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from compile_gate.engine.commands.region_names import regions_of
from compile_gate.schema.cases import CommandSpec, pick
from compile_gate.schema.commands import RegionToReplay
from compile_gate.schema.measurement import BaselineData, Region, by_rank

MAX_REGIONS = 12  # for one command, since each costs about one more compile of its code


def regions_by_rank(measurement: BaselineData | None) -> dict[str, dict[int, Region]]:
    """Return each region that a command has, by its name and by the ranks that list it."""
    if measurement is None:
        return {}
    found: dict[str, dict[int, Region]] = defaultdict(dict)
    for rank, of_rank in enumerate(by_rank(measurement)):
        for region in regions_of(of_rank):
            found[region.name][rank] = region
    return dict(found)


def first_of(listed: dict[int, Region]) -> Region:
    """Return a region as its lowest rank lists it."""
    return listed[min(listed)]


def to_replay(listed: dict[int, Region]) -> RegionToReplay:
    """Return where the ranks must pause for a region. The ranks of a process group pause together."""
    first = first_of(listed)
    ranks = tuple(region.rank for region in listed.values()) if first.world_size > 1 else (first.rank,)
    graphs = tuple(graph for region in listed.values() for graph in region.graphs)
    # With later calls, each process decides by itself at which one it pauses. Several ranks could then disagree.
    later_calls = first.later_calls if len(ranks) == 1 else ()
    return RegionToReplay(
        name=first.name,
        test=first.test,
        function=first.function,
        grad=first.grad,
        call=first.call,
        ranks=ranks,
        graphs=graphs,
        later_calls=later_calls,
    )


def wanted(command: CommandSpec, names: Sequence[str]) -> list[str]:
    """Return the names that the command's `regions` patterns select."""
    if command.regions is None:
        return list(names)
    picked = {name for pattern in command.regions for name in pick(pattern, names)}
    return [name for name in names if name in picked]


def by_priority(
    now: Sequence[Region], before: Sequence[Region], with_a_baseline: Collection[str], refreshing: bool
) -> list[str]:
    """Return the names of the regions, most important first, since only `MAX_REGIONS` of them are checked.

    A check begins with those whose graph has changed, and then those that are new. A refresh begins with those that
    have a baseline to keep up to date.
    """
    known_names = {region.name for region in before}
    known_graphs = {region.graph_hash for region in before}

    def priority(region: Region) -> tuple[bool, ...]:
        is_unchanged = region.graph_hash in known_graphs
        lacks_a_baseline = region.name not in with_a_baseline
        if refreshing:
            return lacks_a_baseline, is_unchanged
        return is_unchanged, lacks_a_baseline, region.name not in known_names

    return [region.name for region in sorted(now, key=priority)]
