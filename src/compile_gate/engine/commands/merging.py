"""Pure functions that merge the events and counts of several processes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from compile_gate.schema.measurement import CompileCost, CudaGraphs, Event


def _site(event: Event) -> object:
    return event.kind, event.operation, event.location


def unique_events(parts: Iterable[Sequence[Event] | None]) -> tuple[Event, ...]:
    """Return the events of all processes, keeping one for each kind, operation and location."""
    return tuple({_site(event): event for part in parts for event in part or ()}.values())


def most_frequent_events(parts: Iterable[Sequence[Event] | None]) -> tuple[Event, ...]:
    """Return, for each kind, operation and location, the events of the process that has the most of them."""
    most: dict[object, tuple[float, list[Event]]] = {}
    for part in parts:
        counts: Counter[object] = Counter()
        for event in part or ():
            counts[_site(event)] += round(event.count)
        for site, count in counts.items():
            if site not in most or count > most[site][0]:
                most[site] = (count, [event for event in part or () if _site(event) == site])
    return tuple(event for _, events in most.values() for event in events)


def largest_cost(costs: Iterable[CompileCost]) -> CompileCost | None:
    """Return the compile cost with the most operators, or None if there is none."""
    return max(costs, key=lambda cost: (cost.ops, cost.graph_hash), default=None)


def cudagraphs(parts: Sequence[CudaGraphs]) -> CudaGraphs:
    """Sum the CUDA graph replays of all processes, merge their events, and keep the most graphs that one recorded."""
    replays = sum(part.replays_per_call for part in parts)
    recorded = max((part.recorded for part in parts if part.recorded is not None), default=None)
    return CudaGraphs(replays_per_call=replays, events=unique_events(part.events for part in parts), recorded=recorded)
