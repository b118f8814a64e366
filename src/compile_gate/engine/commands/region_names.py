"""Names the regions that the processes of a command listed, so that each keeps its name from run to run."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from compile_gate.schema.measurement import BaselineData, Region


def regions_of(data: BaselineData | None) -> tuple[Region, ...]:
    """Return the regions that a baseline or a measurement lists."""
    if data and data.coverage and data.coverage.regions:
        return data.coverage.regions
    return ()


def _candidates(region: Region, also_with_grad: bool) -> Iterator[str]:
    """Yield the names that a region may take, such as `Net`, `Net[2]` and `Net[3]`."""
    stem = region.function
    if region.test:
        stem = f"{region.test}/{stem}"
    labels = []
    if also_with_grad and not region.grad:
        labels.append("no_grad")
        yield f"{stem}[no_grad]"
    else:
        yield stem
    for number in itertools.count(2):
        yield f"{stem}[{','.join([*labels, str(number)])}]"


def _assign_names(group: Sequence[Region], names: Sequence[str], known_graphs: Mapping[str, str]) -> dict[Region, str]:
    """Give each region the name that its graph had before, or else the first of `names` that is still free."""
    free = list(names)
    assigned = {}
    for region in group:
        former_names = [name for name in free if known_graphs.get(name) == region.graph_hash]
        if former_names:
            assigned[region] = former_names[0]
            free.remove(former_names[0])
    for region in group:
        if region not in assigned:
            assigned[region] = free.pop(0)
    return assigned


def named(listed: Sequence[Region], known: Sequence[Region]) -> tuple[Region, ...]:
    """Return the distinct regions under their names, in the order of their first compile.

    Regions with the same function and graph are one. If several share a function, each keeps the name that its graph
    has among the `known` regions, so that adding one does not rename the others. For the same reason, a region of
    several tests stays with the test that it is known by.
    """
    known_names = {re.sub(r"\[[\w,]+\]$", "", region.name) for region in known}  # without labels such as "[2]"

    def precedence(region: Region) -> tuple[bool, str, str, int, str]:
        """Sort duplicates so that the one to keep is first: outside any test, or else in its known test."""
        is_new = f"{region.test}/{region.function}" not in known_names
        return bool(region.test) and is_new, region.test, region.function, region.call, region.graph_hash

    distinct: dict[tuple[str, bool, str], Region] = {}
    for region in sorted(listed, key=precedence):
        distinct.setdefault((region.function, region.grad, region.graph_hash), region)
    groups: dict[tuple[str, str, bool], list[Region]] = defaultdict(list)
    for region in distinct.values():
        groups[region.test, region.function, region.grad].append(region)
    known_graphs = {region.name: region.graph_hash for region in known}
    names: dict[Region, str] = {}
    for (test, function, _), group in groups.items():
        candidates = _candidates(group[0], also_with_grad=(test, function, True) in groups)
        free = list(itertools.islice(candidates, len(group) + len(known)))
        names |= _assign_names(group, free, known_graphs)
    return tuple(dataclasses.replace(region, name=names[region]) for region in dict.fromkeys(listed) if region in names)
