"""The `host_work` check: counts the Python and C function calls that one call of the workload makes."""

import dataclasses
from collections.abc import Iterator

from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.amounts import Amount, diff
from compile_gate.checks.shared.check import (
    NEEDED_TO_PROFILE,
    TIME_CHECKS,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.schema.measurement import BaselineData, Event, HostWork
from compile_gate.schema.results import Figure

_NAME = "host calls"
# A count that varies between passes, as it does beside a polling thread, may rise by this many times its spread.
_ALLOWED_SPREADS = 3


def _line_that_grew(now: HostWork, before: HostWork) -> Event | None:
    """Return the busiest line of the user's function that grew most, if it makes over a quarter of the rise."""

    def growth(line: Event) -> float:
        return now.functions[line.kind] - before.functions.get(line.kind, 0)

    line = max(now.busiest, key=growth, default=None)
    if line is None or growth(line) <= 0.25 * (now.per_call - before.per_call):
        return None
    return line


def _other_python_explains(context: CheckContext, now: HostWork, before: HostWork) -> bool:
    """Whether Python's version changed, and the count is within what another version can explain."""
    assert context.before
    if context.before.environment.python == context.now.environment.python:
        return False
    return now.per_call <= waivers.OTHER_VERSION.bound * before.per_call + context.rules.host_work.floor


def _allowance_for_spread(now: HostWork, before: HostWork) -> float:
    """Return how many extra function calls to allow because the count varies from pass to pass."""
    most = (waivers.UNSTEADY_HOST_CALLS.bound - 1) * before.per_call
    return min(_ALLOWED_SPREADS * max(now.spread, before.spread), most)


def judge(context: CheckContext) -> Outcomes:
    """Compare the count of function calls with the baseline and the budget, and name the functions that changed."""
    now, before, rule = context.now.host_work, context.baseline.host_work, context.rules.host_work
    if now is None:
        return
    yield context.calls
    yield from context.newer_than_the_baseline(before)
    if before and _other_python_explains(context, now, before):
        message = "Host calls were not compared: another version of Python makes other calls for the same code."
        yield context.finding("host_work", "other_python", message, severity="warn", acceptable=True)
        before = None
    count = Amount(
        "host_work", _NAME, now.per_call, None, rule.tolerance, rule.floor, most=rule.max, stands_in_for_time=True
    )
    if before is None:
        yield from count.judge(context)
        return
    count = dataclasses.replace(count, before=before.per_call, floor=rule.floor + _allowance_for_spread(now, before))
    yield from count.judge(context, at=_line_that_grew(now, before), details=diff(before.functions, now.functions))


def moved(context: CheckContext) -> bool:
    """Whether a call may make more function calls than in the baseline. True also if the counts cannot be compared."""
    statuses = {outcome.status for outcome in judge(context) if isinstance(outcome, Figure)}
    return statuses.isdisjoint({"unchanged", "better"})


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the number of function calls in one call of the workload."""
    if data.host_work:
        yield Headline(name=_NAME, value=data.host_work.per_call)


CHECK = Check(
    name="host_work",
    group=Group.COST,
    judge=judge,
    headlines=headlines,
    figures=(Figures("host_work", "probes.host_work:read"),),
    canaries=(Canary("busy", quick=True, located=True),),
    needs=NEEDED_TO_PROFILE,
    explains=TIME_CHECKS,
)
