"""A compile that happened to tune better than the baseline's is no improvement, and should not earn a comment."""

import dataclasses
import math

from compile_gate.judge import programs
from compile_gate.judge.evidence import Evidence
from compile_gate.records.measurement import Facts
from compile_gate.records.results import Figure


def _nothing_else_changed(now: Facts, before: Facts) -> bool:
    """As far as the case's definition, the installed software and the host's calls show."""
    ours, theirs = now.host_work, before.host_work
    same_calls = bool(ours and theirs and math.isclose(ours.per_call, theirs.per_call, rel_tol=0.01))
    same_software = now.environment.software() == before.environment.software()
    return same_calls and same_software and now.definition == before.definition


def _is_lucky(figure: Figure, evidence: Evidence) -> bool:
    now, before = evidence.now, evidence.before
    if not (before and figure.baseline and figure.now and _nothing_else_changed(now, before)):
        return False
    is_stored_time = figure.check == "latency" and figure.basis == "stored"
    is_tuned_count = figure.check in ("kernels", "memory") and programs.chose_other_kernels(now, before)
    # The gain is luck if tuning would explain the same change as a slowdown, from this run back to the baseline.
    slowdown, limit = math.log(figure.baseline / figure.now), math.log1p(evidence.rules.latency.tolerance)
    return (is_stored_time or is_tuned_count) and programs.tuning_explains(before, now, slowdown, limit)


def discounted(figure: Figure, evidence: Evidence) -> Figure:
    is_luck = figure.status == "better" and _is_lucky(figure, evidence)
    return dataclasses.replace(figure, status="unchanged") if is_luck else figure
