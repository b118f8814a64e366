"""Pure functions that merge the reports of a command's processes into one measurement for each rank."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from compile_gate.engine.commands import by_test, merging, region_names
from compile_gate.schema.commands import CommandEnded, ServerEnded
from compile_gate.schema.measurement import (
    Anatomy,
    CompileCost,
    Coverage,
    Environment,
    Event,
    Measurement,
    Region,
    Shapes,
)
from compile_gate.text.wording import plural


def _why_nothing_compiled(run: CommandEnded) -> str:
    """Return what the gate saw of a command in which no process ran compiled code."""
    if not run.processes:
        return "No Python process was seen. One that runs with `-I`, or that gets another `PYTHONPATH`, cannot be."
    seen = f"The gate saw {plural(run.processes, 'Python process')}"
    if run.called_compile:
        return f"{seen}. `torch.compile` was called, but what it returned never was."
    return f"{seen}, and none of them called `torch.compile`."


def _replicas(parts: Sequence[Measurement]) -> list[list[Measurement]]:
    """Group the processes that compile the same callables, as the workers of a pool or of a server do.

    It is chance how many of them get any work, so callers take only the largest figures of each group.
    """
    groups: dict[object, list[Measurement]] = defaultdict(list)
    for index, part in enumerate(parts):
        regions = region_names.regions_of(part)
        callables = frozenset((region.test, region.function, region.location) for region in regions)
        groups[callables or index].append(part)  # a process without regions is a group by itself
    return list(groups.values())


def _total_compile_cost(groups: Sequence[Sequence[Measurement]], server: ServerEnded | None) -> CompileCost | None:
    """Return the compile cost with the most ops, but with graphs, ops, guards and time summed over the groups."""
    busiest = [merging.largest_cost(part.compile_cost for part in group if part.compile_cost) for group in groups]
    costs = [cost for cost in busiest if cost]
    largest = merging.largest_cost(costs)
    if largest is None:
        return None
    figures: dict[str, Any] = {
        name: sum(getattr(cost, name) for cost in costs) for name in ("graphs", "ops", "guards", "time_s")
    }
    if server:
        figures.update(ready_s=server.ready_s, cold_ready_s=server.cold_ready_s)
    return dataclasses.replace(largest, **figures)


def _merge_anatomies(parts: Sequence[Anatomy]) -> Anatomy | None:
    """Merge the graph breaks and the compiled frames of all processes."""
    if not parts:
        return None
    breaks = {cost.event: cost for part in parts for cost in part.breaks}
    compiles = tuple(frame for part in parts for frame in part.compiles)
    return Anatomy(compiled_time=None, shares=(), breaks=tuple(breaks.values()), compiles=compiles)


def _merge_coverage(parts: Sequence[Coverage], known: Sequence[Region], run: CommandEnded) -> Coverage:
    """Sum the graph runs and operators of all processes, and name their regions.

    The regions of skipped and xfail tests are left out, since replaying them could report a fault that is known.
    """
    skipped = {outcome.test for outcome in run.tests if outcome.outcome == "skipped"}
    regions: list[Region] = []
    for part in parts:
        regions += [region for region in part.regions or () if region.test not in skipped]
    if len(parts) > 1:  # xdist gives the tests to other workers in every run
        regions.sort(key=lambda region: region.test)
    return Coverage(
        graph_runs=sum(part.graph_runs for part in parts),
        outside_ops=None,
        inside_ops=sum(part.inside_ops or 0 for part in parts),
        regions=region_names.named(regions, known),
    )


def _merge_shapes(parts: Sequence[Shapes]) -> Shapes:
    """Merge the dynamic and the specialised dimensions of all processes."""
    dynamic = {name for part in parts for name in part.dynamic}
    return Shapes(dynamic=tuple(sorted(dynamic)), specialised=merging.unique_events(part.specialised for part in parts))


def _with_own_versions(gate: Environment, own: Environment) -> Environment:
    """Return the gate's hardware with the versions from the command's Python, which may differ from the gate's."""
    environment = dataclasses.replace(gate, torch=own.torch, python=own.python)
    if own.cuda:
        return dataclasses.replace(environment, triton=own.triton, cuda=own.cuda)
    return environment


def joined(
    parts: Sequence[Measurement], environment: Environment, known: Sequence[Region], run: CommandEnded
) -> Measurement:
    """Merge the measurements of one rank's processes.

    Counts are summed, events other than recompiles are kept once per site, and the memory is that of the largest
    process. Regions keep the names that they have among the `known` ones.
    """
    if not parts:
        return Measurement(
            environment=environment,
            fallbacks=(Event(kind="nothing", details=(_why_nothing_compiled(run),)),),
            coverage=Coverage(graph_runs=0, outside_ops=None, inside_ops=0, regions=()),
        )
    coverage = _merge_coverage([part.coverage for part in parts if part.coverage], known, run)
    fallbacks = merging.unique_events(part.fallbacks for part in parts)
    if coverage.graph_runs:  # a process that compiled nothing is no fault if another one did
        fallbacks = tuple(event for event in fallbacks if event.kind != "nothing")
    replicas = _replicas(parts)
    recompiles: list[Event] = []
    for group in replicas:
        recompiles += merging.most_frequent_events(part.recompiles for part in group)
    late_compiles = None
    if run.server and run.server.got_ready:
        late_compiles = merging.most_frequent_events(part.late_compiles for part in parts)
    cudagraphs = None
    if environment.cuda:
        cudagraphs = merging.cudagraphs([part.cudagraphs for part in parts if part.cudagraphs])
    memories = [part.memory for part in parts if part.memory]
    whole = Measurement(
        environment=_with_own_versions(environment, parts[0].environment),
        fallbacks=fallbacks,
        coverage=coverage,
        graph_breaks=merging.unique_events(part.graph_breaks for part in parts),
        recompiles=tuple(recompiles),
        shapes=_merge_shapes([part.shapes for part in parts if part.shapes]),
        cudagraphs=cudagraphs,
        compile_cost=_total_compile_cost(replicas, run.server),
        memory=max(memories, key=lambda memory: memory.peak_bytes, default=None),
        anatomy=_merge_anatomies([part.anatomy for part in parts if part.anatomy]),
        late_compiles=late_compiles,
    )
    return by_test.with_tests(whole, parts, run.tests)
