"""Recompiles, grouped by call, with their failed guards ranked and put in plain words."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

from compile_gate.schema.measurement import Event, When
from compile_gate.torch_compat import frames, guard_inputs, logs
from compile_gate.torch_compat.dynamo import Message, Position
from compile_gate.worker.observers.attached import Observers

_MAX_REASONS = 4
# The second pass may still compile, because it sees state that the first one created.
_FIRST_STEADY_PASS = 2


def _guards(message: Message) -> list[logs.FailedGuard]:
    """Return the failed guards that a recompile message lists, each with its whole stack."""
    guards = []
    for guard in logs.failed_guards(message.text):
        stack = [*message.stack, *guard.stack]
        for short_path, line in guard.used_at:
            file = frames.by_suffix(short_path)
            if file:
                stack.append((file, line))
        guards.append(dataclasses.replace(guard, stack=stack))
    return guards


def _when(position: Position) -> When:
    if position is None:
        return When()
    pass_index, call = position
    return When(pass_index=pass_index, call=call)


def _reasons(guards: Sequence[logs.FailedGuard]) -> list[str]:
    """Return the first few distinct guards in words, and how many others there are."""
    reasons = list(dict.fromkeys(guard.words for guard in guards))
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = [f"{len(reasons) - _MAX_REASONS} more guards failed"]
    return reasons


def explain(messages: Sequence[Message], kind: str | None = None, count: int = 1) -> Event:
    """Return one event for related recompile messages. Its details are the failed guards, likeliest cause first."""
    guards: list[logs.FailedGuard] = []
    for message in messages:
        guards += _guards(message)
    guards.sort(key=lambda guard: guard.rank)
    stack, when = messages[0].stack, _when(messages[0].position)
    if not guards:
        event = frames.event(stack, kind or "other", count=count, details=["torch gave no reason"])
        return dataclasses.replace(event, when=when)
    likeliest = guards[0]
    for guard in guards:
        if guard.rank == likeliest.rank and frames.own(guard.stack):
            stack = guard.stack
            break
    event = frames.event(stack, kind or likeliest.kind, count=count, details=_reasons(guards))
    changed = guard_inputs.changed_inputs(guard.condition for guard in guards if guard.rank == likeliest.rank)
    event = dataclasses.replace(event, changed_inputs=changed, caller=frames.event(messages[0].stack, "").location)
    return dataclasses.replace(event, when=when, on_break_result=likeliest.on_break_result)


def read(observers: Observers) -> tuple[Event, ...]:
    """Return one event for each call that recompiled.

    One cause recompiles every frame between graph breaks, so an event's count is that of the frame that recompiled
    most.
    """
    by_call: dict[Position, list[Message]] = defaultdict(list)
    for message in observers.dynamo.recompiles:
        by_call[message.position].append(message)
    events = []
    for messages in by_call.values():
        counts = Counter(logs.recompiled_function(message.text) for message in messages)
        events.append(explain(messages, count=max(counts.values())))
    return tuple(events)


def by_function(observers: Observers) -> tuple[Event, ...]:
    """Return one event for each recompiled function, since a command has no declared calls to group them by."""
    groups: dict[str, list[Message]] = defaultdict(list)
    for message in observers.dynamo.recompiles:
        groups[logs.recompiled_function(message.text)].append(message)
    return tuple(explain(group, count=len(group)) for group in groups.values())


def _should_be_steady(position: Position) -> bool:
    return position is not None and position[0] >= _FIRST_STEADY_PASS


def unsettled(observers: Observers) -> Event | None:
    """Return an event for the first compile in the third pass or later, or None. Recompiles take priority."""
    late = [message for message in observers.dynamo.recompiles if _should_be_steady(message.position)]
    if late:
        return explain([message for message in late if message.position == late[0].position])
    for graph in observers.dynamo.graphs:
        if _should_be_steady(graph.position):
            return Event(kind="other", when=_when(graph.position), details=("a new function was compiled",))
    return None
