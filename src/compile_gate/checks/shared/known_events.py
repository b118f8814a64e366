"""Matches events, such as graph breaks, with the baseline's.

Known events pass, new ones fail, and fixed ones warn until the baseline is refreshed.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from compile_gate.checks.shared.amounts import over_budget
from compile_gate.checks.shared.context import CheckContext, Outcomes
from compile_gate.config.checks import KnownEventsRule
from compile_gate.schema.measurement import Event
from compile_gate.schema.record import Location
from compile_gate.schema.results import Figure, Finding, Status
from compile_gate.text.wording import plural

_EPSILON = 0.005  # counts per call are rounded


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
        *([lambda event: (event.file, event.code)] if reworded else []),
    ]
    left_now, left_before = [event.count for event in now], [event.count for event in before]
    for key in keys:
        for now_index, event_now in enumerate(now):
            for before_index, event_before in enumerate(before):
                if left_now[now_index] and left_before[before_index] and key(event_now) == key(event_before):
                    shared = min(left_now[now_index], left_before[before_index])
                    left_now[now_index], left_before[before_index] = (
                        left_now[now_index] - shared,
                        left_before[before_index] - shared,
                    )

    def remaining(events: Sequence[Event], counts: list[float]) -> list[Event]:
        return [
            dataclasses.replace(event, count=round(count, 3))
            for event, count in zip(events, counts, strict=True)
            if count > _EPSILON
        ]

    return remaining(now, left_now), remaining(before, left_before)


def judge_events(
    context: CheckContext,
    check: str,
    noun: str,
    now: Sequence[Event] | None,
    before: Sequence[Event] | None,
    describe: Callable[[Event], Finding],
) -> Outcomes:
    """Report the events that are new or fixed since the baseline, check their budget, and yield their total.

    `noun` names one event in messages, and `describe` makes the finding for one.
    """
    if now is None:
        return
    yield context.calls
    yield from context.unrecorded(check, before)
    rule = context.rules.of(check)
    assert isinstance(rule, KnownEventsRule)
    status: Status = "new"
    if before is not None:
        new, fixed = unmatched(now, before, reworded=context.torch_changed)
        status = "worse" if new else "better" if fixed else "unchanged"
        yield from _report_new_events(new, describe)
        if fixed and not context.now.fallbacks:  # code that is no longer compiled has no breaks, but fixed none
            message = f"Fixed: {plural(total(fixed), noun)}. Refresh the baseline, so that this cannot come back."
            yield context.finding(check, message, severity="warn", subject="fixed", acceptable=True, gain=True)
    if rule.max is not None and total(now) > rule.max:
        status = "worse"
        first = describe(now[0])
        yield over_budget(
            context,
            check,
            plural(2, noun)[2:],
            total(now),
            rule.max,
            at=now[0],
            details=(first.message,),
            fix=first.fix,
        )
    yield Figure(
        check=check,
        name=plural(2, noun)[2:],
        now=total(now),
        baseline=None if before is None else total(before),
        allowed="none new" + ("" if rule.max is None else f", ≤ {rule.max:g}"),
        status=status,
    )


def _report_new_events(events: list[Event], describe: Callable[[Event], Finding]) -> Iterator[Finding]:
    """Yield one finding for each group of new events with the same kind, operation and line, which share a cause."""
    groups: dict[tuple[str, str, Location | None], list[Finding]] = {}
    for event in sorted(events, key=lambda event: event.location is None):
        groups.setdefault((event.kind, event.operation, event.location), []).append(describe(event))
    for (kind, operation, _), (first, *rest) in groups.items():
        again = [finding.message for finding in rest if finding.message != first.message]
        again[3:] = [f"and {len(again) - 3} more like it"] if len(again) > 3 else []
        yield dataclasses.replace(
            first,
            message=f"New {first.message[0].lower()}{first.message[1:]}",
            details=(*first.details, *again),
            subject=f"{kind} {operation}".strip(),
            acceptable=True,
        )
