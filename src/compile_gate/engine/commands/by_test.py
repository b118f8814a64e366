"""Pure functions that merge what the processes of a pytest run saw of each test."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from compile_gate.engine.commands import merging
from compile_gate.schema.commands import PytestOutcome
from compile_gate.schema.measurement import CompileCost, Coverage, Measurement, PerTest


def _merged(parts: Sequence[PerTest], outcome: PytestOutcome | None, *, has_cuda: bool) -> PerTest:
    """Merge what several processes saw of one test. With no `parts`, the test ran without any compiled code.

    A shared fixture counts as a test whose `outcome` is None. Its operators are not counted, because their number is
    not stable: each xdist worker sets it up again, and a process that it starts may serve any number of tests.
    """
    coverages = [part.coverage for part in parts if part.coverage]
    coverage = Coverage(
        graph_runs=max((part.graph_runs for part in coverages), default=0),
        outside_ops=None,
        inside_ops=sum(part.inside_ops or 0 for part in coverages) if outcome else None,
        callables=tuple(sorted({name for part in coverages for name in part.callables})),
    )
    costs = [part.compile_cost for part in parts if part.compile_cost]
    cudagraphs = None
    if has_cuda:
        cudagraphs = merging.cudagraphs([part.cudagraphs for part in parts if part.cudagraphs])
    return PerTest(
        coverage=coverage,
        fallbacks=merging.unique_events(part.fallbacks for part in parts),
        graph_breaks=merging.unique_events(part.graph_breaks for part in parts),
        recompiles=merging.most_frequent_events(part.recompiles for part in parts),
        cudagraphs=cudagraphs,
        compile_cost=merging.largest_cost(costs) or CompileCost(graphs=0, ops=0, guards=0, time_s=0),
        shares_code=any(part.shares_code for part in parts),
        location=outcome.location if outcome else None,
    )


def _total_cost(whole: CompileCost | None, tests: Sequence[PerTest]) -> CompileCost | None:
    """Return the run's compile cost with the sums over its tests, and without hashes, which depend on their order."""
    if whole is None:
        return None
    costs = [test.compile_cost for test in tests if test.compile_cost]
    return dataclasses.replace(
        whole,
        graphs=sum(cost.graphs for cost in costs),
        ops=sum(cost.ops for cost in costs),
        guards=sum(cost.guards for cost in costs),
        graph_hash="",
        code_hash="",
    )


def with_tests(whole: Measurement, parts: Sequence[Measurement], outcomes: Sequence[PytestOutcome]) -> Measurement:
    """Return the measurement of a run with the figures of each test, or as it is if pytest ran no test.

    A test that was skipped, or that is expected to fail, may have stopped anywhere, and so has no figures.
    """
    if not outcomes:
        return whole
    by_id = {outcome.test: outcome for outcome in outcomes}
    seen: dict[str, list[PerTest]] = defaultdict(list, {test: [] for test in by_id})
    for part in parts:
        for test, figures in (part.tests or {}).items():
            seen[test].append(figures)
    tests = {}
    for test in sorted(seen):
        outcome = by_id.get(test)
        if outcome is None or outcome.outcome != "skipped":
            tests[test] = _merged(seen[test], outcome, has_cuda=whole.cudagraphs is not None)
    # A test may make torch fall back on purpose. So the whole run keeps only the fallbacks that happened outside any
    # test, which are listed under the id "", and the event that says that nothing was compiled.
    fallbacks = [event for event in whole.fallbacks or () if event.kind == "nothing"]
    if "" in tests:
        fallbacks += tests[""].fallbacks or ()
        tests[""] = dataclasses.replace(tests[""], fallbacks=())
    return dataclasses.replace(
        whole,
        tests=tests,
        fallbacks=tuple(fallbacks),
        recompiles=tuple(event for test in tests.values() for event in test.recompiles or ()),
        compile_cost=_total_cost(whole.compile_cost, list(tests.values())),
    )
