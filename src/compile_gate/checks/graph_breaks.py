"""The `graph_breaks` check: matches breaks with the baseline's by kind and operation, and not by their total."""

import re
from collections.abc import Callable, Iterator, Sequence

from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.check import (
    COST_CHECKS,
    NEEDED_TO_TRACE,
    WASTEFUL_LINE,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, NotMeasured, Outcomes
from compile_gate.checks.shared.known_events import EventReport, judge_events, subject_of, total, unmatched
from compile_gate.schema.measurement import BaselineData, Event
from compile_gate.schema.results import Figure, Finding, Status
from compile_gate.text.wording import plural, quote

BreakKey = tuple[str, str, bool]  # the kind, the operation, and whether it is inside torch
_EPSILON = 0.005  # counts per call are rounded
_LOG_WORDS = re.compile(r"\b(?:logging|print|warn)\b")
_LOG_CALL = re.compile(
    r"(?:^|[;:]\s*)(?:print|warnings\.warn|[\w.]*log\w*(?:\(.*\))?\.(?:debug|info|warn|error|critical|log)\w*)\(", re.I
)
LOGGING_FIX = "Log outside the compiled region, or only `if not torch.compiler.is_compiling()`."
_FIXES = (
    (
        (".item", " item", "tolist", "scalar_dense", "numpy"),
        "Keep the value a tensor, or read it outside the compiled region.",
    ),
    (
        ("branching", "jump", "assert"),
        "Use `torch.where` or `torch.cond`, or `torch._assert_async` for a check that raises. "
        "Or move the test out of the compiled region.",
    ),
    (("dynamic shape", "nonzero", "data dependent"), "Use a mask of fixed shape, so that no shape depends on data."),
    (("backward",), "Compile the model and the loss, and call `backward()` outside them."),
    (("disable", "graph_break"), "If the break is meant, accept it; if not, remove the call that asks for it."),
    (("skipped", "builtin"), "Call it outside the compiled region, or wrap it in `torch.library.custom_op`."),
)


def _key(event: Event) -> BreakKey:
    return event.kind, event.operation, event.internal


def _rates(events: Sequence[Event]) -> dict[BreakKey, float] | None:
    """Return how often a call hits the breaks of each kind and operation, or None if that was not counted."""
    rates: dict[BreakKey, float] = {}
    for event in events:
        if event.per_call is None:
            return None
        rates[_key(event)] = rates.get(_key(event), 0.0) + event.per_call
    return rates


def _break_that_grew(key: BreakKey, now: Sequence[Event], before: Sequence[Event]) -> Event:
    """Return the break of this kind and operation whose own rate rose most."""
    old_rates = {(event.file, event.code): event.per_call or 0 for event in before}

    def rise(event: Event) -> float:
        return (event.per_call or 0) - old_rates.get((event.file, event.code), 0)

    return max((event for event in now if _key(event) == key), key=rise)


def _more_frequent_breaks(context: CheckContext, now: Sequence[Event], before: Sequence[Event]) -> Iterator[Finding]:
    """Yield a finding for each known break that a call hits more often than in the baseline."""
    rates, old_rates = _rates(now) or {}, _rates(before) or {}
    new_events, _ = unmatched(now, before)
    new_keys = set(map(_key, new_events))
    for key, rate in rates.items():
        if key not in old_rates or rate <= old_rates[key] + _EPSILON:
            continue
        if key in new_keys and not context.torch_changed:
            continue  # a new break has its own finding, which only a torch change can waive
        event = _break_that_grew(key, now, before)
        torch_explains = context.torch_changed and rate <= waivers.OTHER_VERSION.bound * max(old_rates[key], 1)
        yield context.finding(
            "graph_breaks",
            "break_more_often",
            f"A known graph break is met {rate:g} times in a call, up from {old_rates[key]:g}: {name_of(event)}.",
            event,
            severity="warn" if torch_explains else context.rules.graph_breaks.severity,
            subject=subject_of(event),
            details=event.details,
            fix="Move it out of the code that repeats, so that a call meets it once.",
            acceptable=True,
        )


def _check_break_rates(context: CheckContext, now: Sequence[Event], before: Sequence[Event] | None) -> Outcomes:
    """Report the known breaks that a call hits more often than in the baseline, and yield the total as a figure."""
    rates = _rates(now)
    if rates is None:
        yield NotMeasured(reason="the gate's own probe could not count how often the breaks are met")
        return
    if not now:
        return
    met = sum(rates.values())
    old_rates = None if before is None else _rates(before)
    if before is None or old_rates is None:
        yield from context.newer_than_the_baseline(None)
        yield Figure(check="graph_breaks", name="breaks met", now=met)
        return
    findings = list(_more_frequent_breaks(context, now, before))
    yield from findings
    was_met = sum(old_rates.values())
    status: Status = "unchanged"
    if findings:
        status = "worse"
    elif met < was_met - _EPSILON:
        status = "better"
    yield Figure(check="graph_breaks", name="breaks met", now=met, baseline=was_met, status=status)


def of_the_users(data: BaselineData | None) -> list[Event] | None:
    """Return the breaks, except those that FSDP2 or DDP makes by design, or None if breaks were not measured."""
    if data is None or data.graph_breaks is None:
        return None
    return [event for event in data.graph_breaks if not event.by_design]


def name_of(event: Event) -> str:
    """Return a break's kind for a message, with its operation unless the kind already names it."""
    if event.operation in event.kind:
        return quote(event.kind)
    return f"{quote(event.kind)} ({quote(event.operation)})"


def is_logging(event: Event) -> bool:
    """Whether a break comes from printing, warning or logging, or from reading a value only for that."""
    return bool(_LOG_WORDS.search(subject_of(event)) or _LOG_CALL.search(event.code))


def causes_among(events: Sequence[Event]) -> Callable[[Event], object]:
    """Return the function that gives the cause of each of these breaks. One log statement can make many."""
    logging_lines = {event.location for event in events if is_logging(event)} - {None}

    def cause_of(event: Event) -> object:
        if event.location in logging_lines and not (event.library and not is_logging(event)):
            return "logging", event.location
        return event.kind, event.operation, event.location

    return cause_of


def fix_for(event: Event) -> str:
    """Return advice on how to remove this break, or "" if there is none."""
    if is_logging(event):
        return LOGGING_FIX
    text = f"{event.kind} {event.operation}".lower()
    if event.internal and "graph_break" in text:  # torch itself asks for it, as in an optimizer's step
        return ""
    for keywords, fix in _FIXES:
        if any(keyword in text for keyword in keywords):
            return fix
    return ""


def _torch_change_explains_breaks(context: CheckContext, now: Sequence[Event], before: Sequence[Event]) -> bool:
    """Whether torch's version changed, and the new breaks inside torch itself are few enough to only warn.

    A new torch may break inside its own code where the old one did not, and the user can do nothing about that.
    """
    if not context.torch_changed:
        return False
    new, _ = unmatched(now, before, reworded=True)
    return total([event for event in new if event.internal]) <= waivers.OTHER_TORCH_BREAKS.bound


def _note_breaks_by_design(context: CheckContext) -> Outcomes:
    """Note the breaks that FSDP2 or DDP makes by design, and that are not counted."""
    events = [event for event in context.now.graph_breaks or () if event.by_design]
    if not events:
        return
    places = []
    for event in events:
        place = name_of(event)
        if event.location:
            place += f" at {quote(event.location)}"
        places.append(place)
    message = f"Not counted: {plural(total(events), 'graph break')} that FSDP2 or DDP makes by design."
    details = tuple(dict.fromkeys(places))
    yield context.finding("graph_breaks", "breaks_by_design", message, severity="info", details=details)


def judge(context: CheckContext) -> Outcomes:
    """Report new, fixed and more frequent graph breaks, and note those that FSDP2 or DDP makes by design."""
    now, before = of_the_users(context.now), of_the_users(context.before)
    torch_explains = _torch_change_explains_breaks(context, now or (), before or ())

    cause_of = causes_among(now or ())

    def describe(event: Event) -> EventReport:
        noun = "graph break inside torch" if event.internal else "graph break"
        only_warns = event.internal and torch_explains
        if is_logging(event) or cause_of(event) == ("logging", event.location):
            phrase = "graph break from printing or logging"
            if event.operation in ("print", "warn"):
                phrase += f" ({quote(event.operation)})"
            return EventReport(phrase=phrase, details=event.details, fix=LOGGING_FIX, only_warns=only_warns)
        return EventReport(
            phrase=f"{noun}: {name_of(event)}", details=event.details, fix=fix_for(event), only_warns=only_warns
        )

    yield from judge_events(context, "graph_breaks", "graph break", now, before, describe, cause_of=cause_of)
    if now is not None and not context.of_a_command:
        yield from _check_break_rates(context, now, before)
    yield from _note_breaks_by_design(context)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the number of graph breaks, and how often a call hits them."""
    events = of_the_users(data)
    if events is None:
        return
    yield Headline(name="graph breaks", value=total(events))
    rates = _rates(events)
    if rates is not None:
        yield Headline(name="breaks met", value=sum(rates.values()))


CHECK = Check(
    name="graph_breaks",
    group=Group.COMPILED,
    judge=judge,
    headlines=headlines,
    figures=(
        Figures("graph_breaks", "observers.breaks:read"),
        Figures("graph_breaks", "probes.break_rates:read", optional=True),
    ),
    canaries=(WASTEFUL_LINE, Canary("hot_break", located=True)),
    needs=NEEDED_TO_TRACE,
    explains=("fallback", "recompiles", "cudagraphs", "host_syncs", *COST_CHECKS),
)
