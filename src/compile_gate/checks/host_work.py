"""`host_work`: the calls of Python and C functions that one call of the workload takes."""

from collections.abc import Iterator

from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.amounts import Amount, diff
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.schema.measurement import BaselineData, Event, HostWork
from compile_gate.schema.results import Figure

_NAME = "host calls"
_SPREADS = 3  # a count that does not repeat, as beside a thread that polls, gets this much more room


def _line_that_grew(now: HostWork, before: HostWork) -> Event | None:
    """The busiest line of the function that grew most, if the user's code has a real share of the rise."""

    def growth(line: Event) -> float:
        return now.functions[line.kind] - before.functions.get(line.kind, 0)

    line = max(now.busiest, key=growth, default=None)
    return line if line and growth(line) > 0.25 * (now.per_call - before.per_call) else None


def _other_python_explains(context: CheckContext, now: HostWork, before: HostWork) -> bool:
    assert context.before
    if context.before.environment.python == context.now.environment.python:
        return False
    return now.per_call <= waivers.OTHER_PYTHON.bound * before.per_call + context.rules.host_work.floor


def _room_for_spread(now: HostWork, before: HostWork) -> float:
    most = (waivers.UNSTEADY_HOST_CALLS.bound - 1) * before.per_call
    return min(_SPREADS * max(now.spread, before.spread), most)


def judge(context: CheckContext, check: str) -> Outcomes:
    now, before, rule = context.now.host_work, context.before and context.before.host_work, context.rules.host_work
    if now is None:
        return
    yield context.calls
    yield from context.newer_than_the_baseline(before)
    if before and _other_python_explains(context, now, before):
        message = "Host calls were not compared: another version of Python makes other calls for the same code."
        yield context.finding(check, message, severity="warn", acceptable=True)
        before = None
    floor = rule.floor + (_room_for_spread(now, before) if before else 0)
    earlier = before.per_call if before else None
    count = Amount(check, _NAME, now.per_call, earlier, rule.tolerance, floor, most=rule.max, stands_in_for_time=True)
    where = {"at": _line_that_grew(now, before), "details": diff(before.functions, now.functions)} if before else {}
    yield from count.judge(context, **where)  # type: ignore[arg-type]


def moved(context: CheckContext) -> bool:
    """Whether the host may have more to do than for the baseline. If that was not counted, it may."""
    statuses = {each.status for each in judge(context, "host_work") if isinstance(each, Figure)}
    return statuses.isdisjoint({"unchanged", "better"})


def headlines(facts: BaselineData) -> Iterator[Headline]:
    if facts.host_work:
        yield Headline(name=_NAME, value=facts.host_work.per_call)
