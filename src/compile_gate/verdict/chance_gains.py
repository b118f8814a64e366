"""Discounts gains that come from the autotuner's choices or from a faster machine.

Such a gain is not reported as an improvement, and cannot offset a rise in another figure. Nor is a gain beside a
failure that may have caused it.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from compile_gate.checks.registry import check_named
from compile_gate.checks.shared import autotuning, waivers
from compile_gate.checks.shared.check import Group
from compile_gate.checks.shared.context import CheckContext, Outcome
from compile_gate.checks.timing import statistics
from compile_gate.checks.timing.comparisons import TimedCase
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.results import Failure, Figure, Finding
from compile_gate.schema.timing import DEVICE_TIME


def _nothing_else_changed(now: BaselineData, before: BaselineData) -> bool:
    """Whether the case's definition and the software are the same, and host calls have not fallen by over 1%."""
    if now.definition != before.definition or now.environment.software() != before.environment.software():
        return False
    if now.host_work is None or before.host_work is None:
        return False
    return now.host_work.per_call >= 0.99 * before.host_work.per_call


def _drift_explains(timed: TimedCase, gain: float) -> bool:
    """Whether a faster machine can explain a gain in wall time: it is within the drift, and eager gained too."""
    if gain > statistics.drift_allowance(timed.context.now):
        return False
    return timed.eager_change is None or -timed.eager_change >= gain / 2


def _is_chance_gain(figure: Figure, context: CheckContext) -> bool:
    """Whether the machine or the autotuner can explain this figure's improvement."""
    now, before = context.now, context.before
    if not (before and figure.baseline and figure.now):
        return False
    if figure.check not in ("latency", "kernels", "memory") or figure.basis == "paired":
        return False
    gain, limit = math.log(figure.baseline / figure.now), math.log1p(context.rules.latency.tolerance)
    is_wall_time = figure.check == "latency" and figure.name != DEVICE_TIME
    if is_wall_time and now.timing and _drift_explains(TimedCase(context, now.timing), gain):
        return True
    if not _nothing_else_changed(now, before):
        return False
    # The gain is chance if tuning would explain the same change as a rise, from this run back to the baseline.
    if figure.check == "latency":
        return autotuning.explains_time(before, now, gain, limit, figure.now)
    return gain <= math.log(waivers.TUNED_COST.bound) and autotuning.picked_other_kernels(before, now)


def discounted(outcomes: Sequence[Outcome | Failure], context: CheckContext) -> Iterator[Outcome | Failure]:
    """Yield the outcomes, with each figure marked as unchanged if its improvement may be chance."""
    for outcome in outcomes:
        if isinstance(outcome, Figure) and outcome.status == "better" and _is_chance_gain(outcome, context):
            yield dataclasses.replace(outcome, status="unchanged")
        else:
            yield outcome


def _may_cause_gains(outcome: Outcome | Failure) -> bool:
    """Whether a failure shows that the compiled build leaves work out, as it does after a lost guard."""
    if not isinstance(outcome, Finding) or outcome.severity != "fail":
        return False
    return check_named(outcome.check).group is Group.RIGHT or outcome.check == "fallback"


def unpraised(outcomes: Sequence[Outcome | Failure]) -> Iterator[Outcome | Failure]:
    """Yield the outcomes, with no gain among them if values are wrong or code is no longer compiled."""
    is_suspect = any(map(_may_cause_gains, outcomes))
    for outcome in outcomes:
        if is_suspect and isinstance(outcome, Figure) and outcome.status == "better":
            yield dataclasses.replace(outcome, status="unchanged")
        elif not (is_suspect and isinstance(outcome, Finding) and outcome.gain):
            yield outcome
