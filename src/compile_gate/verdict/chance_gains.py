"""Discounts gains that come from the autotuner's choices or from a faster machine.

Such a gain is not reported as an improvement, and cannot offset a rise in another figure.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from compile_gate.checks.shared import autotuning, waivers
from compile_gate.checks.shared.context import CheckContext, Outcome
from compile_gate.checks.timing.stored import StoredTimes
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.results import Failure, Figure
from compile_gate.schema.timing import DEVICE_TIME


def _nothing_else_changed(now: BaselineData, before: BaselineData) -> bool:
    """Whether the case's definition and the software are the same, and host calls have not fallen by over 1%."""
    work_now, work_before = now.host_work, before.host_work
    no_fewer_calls = bool(work_now and work_before and work_now.per_call >= 0.99 * work_before.per_call)
    same_software = now.environment.software() == before.environment.software()
    return no_fewer_calls and same_software and now.definition == before.definition


def _machine_explains(times: StoredTimes, gain: float) -> float:
    """Return the log of the gain in wall time that a slower machine in the baseline's run can explain."""
    if times.eager_change is not None and -times.eager_change < gain / 2:
        return 0.0
    if times.timings[1].disturbances:
        return math.log(waivers.DISTURBANCE.bound)
    return max(0.0, -times.cpu_change(min, max))


def _is_chance_gain(figure: Figure, context: CheckContext) -> bool:
    """Whether the machine or the autotuner can explain this figure's improvement."""
    now, before = context.now, context.before
    if not (before and figure.baseline and figure.now):
        return False
    if figure.check not in ("latency", "kernels", "memory") or figure.basis == "paired":
        return False
    gain, limit = math.log(figure.baseline / figure.now), math.log1p(context.rules.latency.tolerance)
    is_wall_time = figure.check == "latency" and figure.name != DEVICE_TIME
    if is_wall_time and gain <= _machine_explains(StoredTimes(now, before), gain):
        return True
    if not _nothing_else_changed(now, before):
        return False
    # The gain is chance if tuning would explain the same change as a slowdown, from this run back to the baseline.
    if figure.check == "latency":
        return autotuning.tuning_explains(before, now, gain, limit, figure.now)
    return autotuning.other_kernels_explain(before, now, gain, limit)


def discounted(outcomes: Sequence[Outcome | Failure], context: CheckContext) -> Iterator[Outcome | Failure]:
    """Yield the outcomes, with each figure marked as unchanged if its improvement may be chance."""
    for outcome in outcomes:
        if isinstance(outcome, Figure) and outcome.status == "better" and _is_chance_gain(outcome, context):
            yield dataclasses.replace(outcome, status="unchanged")
        else:
            yield outcome
