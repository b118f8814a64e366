"""Judges what a server compiles after it is ready, for the `recompiles` check.

Known compiles are noted, new ones fail, and fixed ones warn until the baseline is refreshed.
"""

from collections import defaultdict
from collections.abc import Sequence

from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.amounts import over_budget
from compile_gate.checks.shared.context import CheckContext, Outcomes
from compile_gate.checks.shared.known_events import total, unmatched
from compile_gate.schema.measurement import Event
from compile_gate.schema.record import Location
from compile_gate.schema.results import Figure, Finding, Status
from compile_gate.text.wording import listed, plural

NAME = "compiles after ready"
# In the order of `LateCompileKind`, causes first.
_WHAT_HAPPENS = {
    "dynamo": "Dynamo compiles",
    "triton_autotuning": "Triton autotunes a kernel",
    "triton": "Triton compiles a kernel",
    "cuda_graph": "a CUDA graph is captured",
    "inductor_autotuning": "Inductor autotunes a kernel",
}
_FIX = "Make such a call before the server says that it is ready; three times if it uses CUDA graphs."


def _repeatable(events: Sequence[Event]) -> list[Event]:
    """Return the events that every run has. Inductor autotunes only if its cache lacks the result."""
    return [event for event in events if event.kind != "inductor_autotuning"]


def _autotuning_by_itself(events: Sequence[Event]) -> list[Event]:
    """Return Inductor's autotuning on the lines that compile nothing else."""
    compiling = {event.location for event in _repeatable(events)}
    return [event for event in events if event.location not in compiling]


def _by_line(events: Sequence[Event]) -> dict[Location | None, list[Event]]:
    """Group the events by line, causes first. A compile and the capture that follows it are one finding."""
    groups: dict[Location | None, list[Event]] = defaultdict(list)
    for event in sorted(events, key=lambda event: list(_WHAT_HAPPENS).index(event.kind)):
        groups[event.location].append(event)
    return groups


def _finding(context: CheckContext, events: Sequence[Event], *, is_new: bool) -> Finding:
    """Return the finding for the compiles on one line."""
    phrases = []
    for event in events:
        times = f" {event.count:g} times" if event.count > 1 else ""
        phrases.append(f"{_WHAT_HAPPENS[event.kind]}{times}")
    message = f"After the server is ready, {listed(phrases)}."
    severity: str = context.rules.recompiles.severity
    if not is_new:
        severity = "info"
    elif context.baseline.late_compiles is None:
        severity = "warn"
        message += " A baseline takes that as normal."
    return context.finding(
        "recompiles",
        "late_compile" if is_new else "known_late_compile",
        message,
        events[0],
        subject=events[0].kind,
        severity=severity,
        details=tuple(detail for event in events for detail in event.details),
        fix=_FIX,
        acceptable=is_new and context.baseline.late_compiles is not None,
    )


def judge(context: CheckContext) -> Outcomes:
    """Report each line on which a server compiles after it is ready, and check their budget."""
    events, stored = context.now.late_compiles, context.baseline.late_compiles
    if events is None:
        return
    yield from context.newer_than_the_baseline(stored)
    now = _repeatable(events)
    new, fixed = unmatched(now, _repeatable(stored or ()))
    autotuning = _autotuning_by_itself(events)
    if total(autotuning) > total(_autotuning_by_itself(stored or ())) + waivers.LATE_AUTOTUNING.bound:
        new = [*new, *autotuning]
    new_by_line = _by_line(new)
    for line, on_the_line in _by_line(events).items():
        yield _finding(context, new_by_line.get(line, on_the_line), is_new=line in new_by_line)
    status: Status = "new" if stored is None else "unchanged"
    if fixed and not context.now.fallbacks:
        status = "better"
        count = plural(total(fixed), "compile")
        message = f"Fixed: {count} after ready. Refresh the baseline, so that this cannot come back."
        yield context.finding(
            "recompiles", "fixed_events", message, subject=NAME, severity="warn", acceptable=True, gain=True
        )
    if new and stored is not None:
        status = "worse"
    allowed = "none new"
    most = context.rules.recompiles.max_after_ready
    if most is not None:
        allowed += f", ≤ {most:g}"
    if most is not None and total(now) > most:
        status = "worse"
        yield over_budget(context, "recompiles", NAME, total(now), most, at=now[0], fix=_FIX)
    was_total = None if stored is None else total(_repeatable(stored))
    yield Figure(check="recompiles", name=NAME, now=total(now), baseline=was_total, allowed=allowed, status=status)
