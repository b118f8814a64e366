"""Flags or drops the figures of passes that did other work than the first pass."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from compile_gate.checks.registry import TIMED, check_named
from compile_gate.schema.measurement import GraphRuns, Measurement, Missing
from compile_gate.text.wording import plural

# These fields are the same in every pass, or are read from the first passes.
_INDEPENDENT_OF_LATER_PASSES = ("values", "custom", "outputs")
_FIX = "The workload keeps state that the gate cannot restore. Put it back in `reset=`."


def _replayed_fields(check: str) -> list[str]:
    """Return the check's measurement fields that come from the counted or the timed passes."""
    return [
        figures.field
        for figures in check_named(check).figures
        if not figures.optional
        and figures.field not in _INDEPENDENT_OF_LATER_PASSES
        and (check in TIMED or (figures.source or "").startswith("probes."))
    ]


def _reason(runs: GraphRuns) -> str:
    """Return a clause that says how many compiled graphs the first pass and the later passes ran."""
    later = f"{min(runs.later):g}"
    if len(runs.later) > 1:
        later += f" to {max(runs.later):g}"
    return f"the first pass ran {plural(runs.first, 'compiled graph')}, and the counted and timed passes {later}"


def without_other_work(now: Measurement, checks: Iterable[str]) -> Measurement:
    """Return the measurement, with a reason in `missing` for each check whose passes did other work than the first.

    Their figures are dropped too if a later pass ran no graph, or if the later passes differ from each other.
    """
    runs = now.graph_runs
    if runs is None or not runs.later or now.unsettled or now.fallbacks:  # those findings explain unequal passes
        return now
    idle = runs.first > 0 and not min(runs.later)
    uneven = len(runs.later) > 1 and not runs.random
    if not idle and not uneven and (runs.rebuilt or runs.random or runs.later == (runs.first,)):
        return now
    affected = [check for check in checks if _replayed_fields(check)]
    missing = [Missing(check=check, reason=_reason(runs), fix=_FIX) for check in affected]
    # Passes that agree with each other, as after work that is done only once, still give figures that repeat.
    dropped: dict[str, Any] = {}
    if idle or uneven:
        for check in affected:
            dropped |= dict.fromkeys(_replayed_fields(check))
    return dataclasses.replace(now, missing=(*now.missing, *missing), **dropped)
