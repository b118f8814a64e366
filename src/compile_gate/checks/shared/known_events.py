"""Matches events, such as graph breaks, with the baseline's.

Known events pass, new ones fail, and fixed ones warn until the baseline is refreshed.
"""

import dataclasses
from collections.abc import Callable, Sequence

from compile_gate.checks.shared.amounts import over_budget
from compile_gate.checks.shared.context import CheckContext, Outcomes
from compile_gate.config.checks import KnownEventsRule
from compile_gate.schema.measurement import Event
from compile_gate.schema.record import Record
from compile_gate.schema.results import Figure, Finding, Status
from compile_gate.text.wording import capital, plural

_EPSILON = 0.005  # counts per call are rounded
_MAX_REPEATS_SHOWN = 3


class EventReport(Record):
    """What to say of one event. `phrase` completes "New ...", and `only_warns` overrides the rule's severity."""

    phrase: str
    details: tuple[str, ...] = ()
    fix: str = ""
    only_warns: bool = False


Describe = Callable[[Event], EventReport]


def subject_of(event: Event) -> str:
    """Return the subject of a finding about this event."""
    return f"{event.kind} {event.operation}".strip()


def total(events: Sequence[Event]) -> float:
    """Return the sum of the events' counts."""
    return round(sum(event.count for event in events), 3)


def unmatched(
    now: Sequence[Event], before: Sequence[Event], *, reworded: bool = False
) -> tuple[list[Event], list[Event]]:
    """Return the new events and the fixed ones.

    Events match by kind and operation. File and code only decide which of several such events is the new one. With
    `reworded`, events on the same line of code match too, since another torch version may name them differently.
    """
    keys: list[Callable[[Event], object]] = [
        lambda event: (event.kind, event.operation, event.internal, event.file, event.code),
        lambda event: (event.kind, event.operation, event.internal, event.file),
        lambda event: (event.kind, event.operation, event.internal),
    ]
    if reworded:
        keys.append(lambda event: (event.file, event.code))
    left_now = [event.count for event in now]
    left_before = [event.count for event in before]
    for key in keys:
        for now_index, event_now in enumerate(now):
            for before_index, event_before in enumerate(before):
                matched = min(left_now[now_index], left_before[before_index])
                if matched and key(event_now) == key(event_before):
                    left_now[now_index] -= matched
                    left_before[before_index] -= matched
    return _with_counts(now, left_now), _with_counts(before, left_before)


def _with_counts(events: Sequence[Event], counts: Sequence[float]) -> list[Event]:
    """Return the events with these counts in place of their own, leaving out those with none."""
    return [
        dataclasses.replace(event, count=round(count, 3))
        for event, count in zip(events, counts, strict=True)
        if count > _EPSILON
    ]


def _site(event: Event) -> object:
    return event.kind, event.operation, event.location


def judge_events(
    context: CheckContext,
    check: str,
    noun: str,
    now: Sequence[Event] | None,
    before: Sequence[Event] | None,
    describe: Describe,
    *,
    list_repeats: bool = False,
    cause_of: Callable[[Event], object] = _site,
) -> Outcomes:
    """Report the events that are new or fixed since the baseline, check their budget, and yield their total.

    `noun` names one event in messages. Events with the same `cause_of` make one finding. With `list_repeats`, its
    details describe the later ones too.
    """
    if now is None:
        return
    yield context.calls
    yield from context.unrecorded(check, before)
    rule = context.rules.of(check)
    assert isinstance(rule, KnownEventsRule)
    name = plural(2, noun).removeprefix("2 ")
    status: Status = "new"
    was_total = None
    if before is not None:
        was_total = total(before)
        new, fixed = unmatched(now, before, reworded=context.torch_changed)
        status = _status(new, fixed)
        for first, *repeats in by_cause(new, cause_of):
            yield _report_new_event(context, check, first, repeats if list_repeats else [], describe)
        if fixed and not context.now.fallbacks:  # code that is no longer compiled has no breaks, but fixed none
            message = f"Fixed: {plural(total(fixed), noun)}. Refresh the baseline, so that this cannot come back."
            yield context.finding(check, "fixed_events", message, severity="warn", acceptable=True, gain=True)
    allowed = "none new"
    if rule.max is not None:
        allowed += f", ≤ {rule.max:g}"
        if total(now) > rule.max:
            status = "worse"
            report = describe(now[0])
            details = (f"{capital(report.phrase)}.",)
            yield over_budget(context, check, name, total(now), rule.max, at=now[0], details=details, fix=report.fix)
    yield Figure(check=check, name=name, now=total(now), baseline=was_total, allowed=allowed, status=status)


def _status(new: Sequence[Event], fixed: Sequence[Event]) -> Status:
    if new:
        return "worse"
    return "better" if fixed else "unchanged"


def by_cause(events: Sequence[Event], cause_of: Callable[[Event], object] = _site) -> list[list[Event]]:
    """Group the events that have the same cause: by default, kind, operation and line. Those without a line go last."""
    groups: dict[object, list[Event]] = {}
    for event in sorted(events, key=lambda event: event.location is None):
        groups.setdefault(cause_of(event), []).append(event)
    return list(groups.values())


def _report_new_event(
    context: CheckContext, check: str, event: Event, repeats: Sequence[Event], describe: Describe
) -> Finding:
    """Return the finding for a new event, with its first few `repeats` in the details."""
    report = describe(event)
    details = list(report.details)
    for repeat in repeats[:_MAX_REPEATS_SHOWN]:
        details.append(f"{capital(describe(repeat).phrase)}.")
    if len(repeats) > _MAX_REPEATS_SHOWN:
        details.append(f"and {len(repeats) - _MAX_REPEATS_SHOWN} more like it")
    return context.finding(
        check,
        "new_event",
        f"New {report.phrase}.",
        event,
        subject=subject_of(event),
        severity="warn" if report.only_warns else context.rules.of(check).severity,
        details=tuple(details),
        fix=report.fix,
        acceptable=True,
    )
