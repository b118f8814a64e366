"""The registry of checks. The planner, the self-test, the verdict and the manual all take their list from here."""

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


def headlines(data: BaselineData) -> list[Headline]:
    """Return the gated figures of all checks in a baseline, each from the rank on which it is worst."""
    by_name: dict[str, list[Headline]] = {}
    for rank in by_rank(data):
        for check in _ALL:
            if check.headlines is None:
                continue
            for headline in check.headlines(rank):
                by_name.setdefault(headline.name, []).append(headline)
    return [max(of_all_ranks, key=lambda headline: headline.badness) for of_all_ranks in by_name.values()]
