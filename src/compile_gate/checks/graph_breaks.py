"""The `graph_breaks` check: matches breaks with the baseline's by kind and operation, and not by their total."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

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
from compile_gate.schema.results import Figure, Status
from compile_gate.text.wording import plural, quote

_EPSILON = 0.005  # counts per call are rounded
_FIXES = (
    (("item", "tolist", "scalar_dense", "numpy"), "Keep the value a tensor, or read it outside the compiled region."),
    (
        ("branching", "jump", "assert"),
        "Use `torch.where` or `torch.cond`, or move the test out of the compiled region.",
    ),
    (("logg", "print", "warn"), "Log outside the compiled region, or only `if not torch.compiler.is_compiling()`."),
    (("dynamic shape", "nonzero", "data dependent"), "Use a mask of fixed shape, so that no shape depends on data."),
    (("backward",), "Compile the model and the loss, and call `backward()` outside them."),
    (("disable", "graph_break"), "If the break is meant, accept it; if not, remove the call that asks for it."),
    (("skipped", "builtin"), "Call it outside the compiled region, or wrap it in `torch.library.custom_op`."),
)


def _rates(events: Sequence[Event]) -> dict[tuple[str, str, bool], float] | None:
    """Return how often a call hits the breaks of each kind and operation, or None if that was not counted."""
    rates: dict[tuple[str, str, bool], float] = defaultdict(float)
    for event in events:
        if event.per_call is None:
            return None
        rates[event.kind, event.operation, event.internal] += event.per_call
    return rates


def _check_break_rates(context: CheckContext, now: Sequence[Event], before: Sequence[Event] | None) -> Outcomes:
    """Report each known break that a call hits more often than in the baseline, and yield the total as a figure."""
    rates, old_rates = _rates(now), None if before is None else _rates(before)
    if rates is None:
        yield NotMeasured(reason="the gate's own probe could not count how often the breaks are met")
        return
    if not now:
        return
    yield from context.newer_than_the_baseline(old_rates)
    new = {(event.kind, event.operation, event.internal) for event in unmatched(now, before or ())[0]}
    more_frequent = [key for key, rate in rates.items() if old_rates and rate > old_rates.get(key, rate) + _EPSILON]
    if not context.torch_changed:  # a new break has its own finding, which only a torch change can waive
        more_frequent = [key for key in more_frequent if key not in new]
    for key in more_frequent:
        assert old_rates and before
        stored = {(event.file, event.code): event.per_call or 0 for event in before}
        same = (event for event in now if (event.kind, event.operation, event.internal) == key)
        event = max(
            same, key=lambda candidate: (candidate.per_call or 0) - stored.get((candidate.file, candidate.code), 0)
        )
        torch_explains = context.torch_changed and rates[key] <= waivers.OTHER_VERSION.bound * max(old_rates[key], 1)
        yield context.finding(
            "graph_breaks",
            "break_more_often",
            f"A known graph break is met {rates[key]:g} times in a call, up from {old_rates[key]:g}: {name_of(event)}.",
            event,
            severity="warn" if torch_explains else context.rules.graph_breaks.severity,
            subject=subject_of(event),
            details=event.details,
            fix="Move it out of the code that repeats, so that a call meets it once.",
            acceptable=True,
        )
    met, was_met = sum(rates.values()), None if old_rates is None else sum(old_rates.values())
    status: Status = "new" if was_met is None else "better" if met < was_met - _EPSILON else "unchanged"
    yield Figure(
        check="graph_breaks", name="breaks met", now=met, baseline=was_met, status="worse" if more_frequent else status
    )


def of_the_users(data: BaselineData | None) -> list[Event] | None:
    """Return the breaks, except those that FSDP2 or DDP makes by design, or None if breaks were not measured."""
    if data is None or data.graph_breaks is None:
        return None
    return [event for event in data.graph_breaks if not event.by_design]


def name_of(event: Event) -> str:
    """Return a break's kind for a message, with its operation unless the kind already names it."""
    return quote(event.kind) + (f" ({quote(event.operation)})" if event.operation not in event.kind else "")


def fix_for(event: Event) -> str:
    """Return advice on how to remove this break, or "" if there is none."""
    text = f"{event.kind} {event.operation}".lower()
    return next((fix for keywords, fix in _FIXES if any(keyword in text for keyword in keywords)), "")


def _torch_change_explains_breaks(context: CheckContext, now: Sequence[Event], before: Sequence[Event]) -> bool:
    """Whether torch's version changed, and the new breaks inside torch itself are few enough to only warn.

    A new torch may break inside its own code where the old one did not, and the user can do nothing about that.
    """
    if not context.torch_changed:
        return False
    new, _ = unmatched(now, before, reworded=True)
    return total([event for event in new if event.internal]) <= waivers.OTHER_TORCH_BREAKS.bound


def judge(context: CheckContext) -> Outcomes:
    """Report new, fixed and more frequent graph breaks, and note those that FSDP2 or DDP makes by design."""
    now, before = of_the_users(context.now), of_the_users(context.before)
    torch_explains = _torch_change_explains_breaks(context, now or (), before or ())

    def describe(event: Event) -> EventReport:
        noun = "graph break inside torch" if event.internal else "graph break"
        return EventReport(
            phrase=f"{noun}: {name_of(event)}",
            details=event.details,
            fix=fix_for(event),
            only_warns=event.internal and torch_explains,
        )

    yield from judge_events(context, "graph_breaks", "graph break", now, before, describe)
    if now is not None and not context.of_a_command:
        yield from _check_break_rates(context, now, before)
    if by_design := [event for event in context.now.graph_breaks or () if event.by_design]:
        message = f"Not counted: {plural(total(by_design), 'graph break')} that FSDP2 or DDP makes by design."
        details = dict.fromkeys(
            name_of(event) + (f" at {quote(event.location)}" if event.location else "") for event in by_design
        )
        yield context.finding("graph_breaks", "breaks_by_design", message, severity="info", details=tuple(details))


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the number of graph breaks, and how often a call hits them."""
    if (events := of_the_users(data)) is not None:
        yield Headline(name="graph breaks", value=total(events))
        if (rates := _rates(events)) is not None:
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
