"""Joining the reports of a command's processes into one measurement for each rank. Pure."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from compile_gate.schema.measurement import (
    Anatomy,
    CompileCost,
    Coverage,
    CudaGraphs,
    Environment,
    Event,
    Measurement,
    Shapes,
)

_NOT_SEEN = (
    "No Python process of the command compiled. One that runs with `-I`, or sets `PYTHONPATH` anew, is not seen."
)


def _once_for_each_site(parts: Iterable[Sequence[Event] | None]) -> tuple[Event, ...]:
    events = (event for part in parts for event in part or ())
    return tuple({(each.kind, each.operation, each.location): each for each in events}.values())


def _cost(costs: Sequence[CompileCost]) -> CompileCost:
    largest = max(costs, key=lambda each: (each.ops, each.graph_hash))
    sums: dict[str, Any] = {
        name: sum(getattr(each, name) for each in costs) for name in ("graphs", "ops", "guards", "time_s")
    }
    return dataclasses.replace(largest, **sums)


def _anatomy(parts: Sequence[Anatomy]) -> Anatomy | None:
    breaks = {cost.event: cost for part in parts for cost in part.breaks}
    compiles = tuple(frame for part in parts for frame in part.compiles)
    return Anatomy(compiled_time=None, shares=(), breaks=tuple(breaks.values()), compiles=compiles) if parts else None


def _with_own_versions(gate: Environment, own: Environment) -> Environment:
    """Return the gate's hardware with the versions in the command's Python, which may be another."""
    environment = dataclasses.replace(gate, torch=own.torch, python=own.python)
    if own.cuda:
        return dataclasses.replace(environment, triton=own.triton, cuda=own.cuda)
    return environment


def joined(parts: Sequence[Measurement], environment: Environment) -> Measurement:
    """Counts add up, an event stands once for its site, and the memory is that of the largest process."""
    if not parts:
        return Measurement(
            environment=environment,
            fallbacks=(Event(kind="nothing", details=(_NOT_SEEN,)),),
            coverage=Coverage(graph_runs=0, outside_ops=None, inside_ops=0),
        )
    coverage, graphs = [each.coverage for each in parts if each.coverage], [e.cudagraphs for e in parts if e.cudagraphs]
    shapes, runs = [each.shapes for each in parts if each.shapes], sum(each.graph_runs for each in coverage)
    fallbacks = _once_for_each_site(each.fallbacks for each in parts)
    return Measurement(
        environment=_with_own_versions(environment, parts[0].environment),
        fallbacks=tuple(each for each in fallbacks if each.kind != "nothing" or not runs),
        coverage=Coverage(graph_runs=runs, outside_ops=None, inside_ops=sum(e.inside_ops or 0 for e in coverage)),
        graph_breaks=_once_for_each_site(each.graph_breaks for each in parts),
        recompiles=tuple(event for each in parts for event in each.recompiles or ()),
        shapes=Shapes(
            dynamic=tuple(sorted({name for each in shapes for name in each.dynamic})),
            specialised=_once_for_each_site(each.specialised for each in shapes),
        ),
        cudagraphs=CudaGraphs(
            replays_per_call=sum(each.replays_per_call for each in graphs),
            events=_once_for_each_site(each.events for each in graphs),
        )
        if environment.cuda
        else None,
        compile_cost=_cost([each.compile_cost for each in parts if each.compile_cost]),
        memory=max((each.memory for each in parts if each.memory), key=lambda each: each.peak_bytes),
        anatomy=_anatomy([each.anatomy for each in parts if each.anatomy]),
    )
