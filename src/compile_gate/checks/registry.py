"""The registry of checks. The planner, the self-test, the verdict and the manual all take their list from here."""

from collections.abc import Iterable

from compile_gate.checks import (
    baseline,
    collectives,
    compile_cost,
    cudagraphs,
    custom,
    fallback,
    flops,
    graph_breaks,
    host_syncs,
    host_work,
    kernels,
    latency,
    memory,
    outputs,
    plugin_checks,
    recompiles,
    speedup,
    values,
    variations,
)
from compile_gate.checks.shared.check import TIMES, Check
from compile_gate.checks.shared.context import Headline
from compile_gate.schema.measurement import BaselineData, by_rank

# In the order in which they run and are reported.
_ALL = (
    values.NUMERICS,
    values.GRADIENTS,
    values.STATE,
    values.RANDOMNESS,
    values.LAYOUT,
    variations.CHECK,
    outputs.CHECK,
    fallback.CHECK,
    graph_breaks.CHECK,
    recompiles.CHECK,
    cudagraphs.CHECK,
    host_syncs.CHECK,
    collectives.CHECK,
    kernels.CHECK,
    host_work.CHECK,
    memory.CHECK,
    flops.CHECK,
    compile_cost.CHECK,
    latency.CHECK,
    speedup.CHECK,
    custom.CHECK,
    baseline.CHECK,
)
CHECKS: dict[str, Check] = {check.name: check for check in _ALL}
TIMED = frozenset(check.name for check in _ALL if TIMES in check.figures)


def check_named(name: str) -> Check:
    """Return one of the gate's own checks, or else the check that a plugin has added under this name."""
    return CHECKS.get(name) or plugin_checks.check(name)


def checks_among(names: Iterable[str]) -> dict[str, Check]:
    """Return all of the gate's own checks by name, and after them the plugins' checks that are among these names."""
    return {name: check_named(name) for name in (*CHECKS, *sorted(set(names) - CHECKS.keys()))}


def headlines(data: BaselineData) -> list[Headline]:
    """Return the gated figures of all checks in a baseline, each from the rank on which it is worst."""
    by_name: dict[str, list[Headline]] = {}
    sources = [*(check.headlines for check in _ALL if check.headlines), plugin_checks.headlines]
    for rank in by_rank(data):
        for headlines_of in sources:
            for headline in headlines_of(rank):
                by_name.setdefault(headline.name, []).append(headline)
    return [max(of_all_ranks, key=lambda headline: headline.badness) for of_all_ranks in by_name.values()]
