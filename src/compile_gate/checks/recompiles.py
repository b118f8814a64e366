"""The `recompiles` check: finds recompiles over the declared calls, and when the same calls are replayed."""

import functools
from collections.abc import Iterator

from compile_gate.checks.shared import late_compiles
from compile_gate.checks.shared.check import (
    COST_CHECKS,
    NEEDED_TO_TRACE,
    WASTEFUL_LINE,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.checks.shared.known_events import EventReport, judge_events, subject_of, total
from compile_gate.checks.shared.value_messages import describe_place, describe_when
from compile_gate.schema.measurement import BaselineData, Event, Shapes
from compile_gate.schema.results import Finding
from compile_gate.schema.variants import Trait
from compile_gate.text.wording import quote

_FIXES = {
    "value": "Keep the changing number in a tensor, and update that in place.",
    "shape": "Pad to a fixed shape, or mark the dimension with `torch._dynamo.mark_dynamic`.",
    "attribute": "Create it before the first call, in `__init__`.",
    "dtype": "Convert the input before the compiled call.",
    "layout": "Call `.contiguous()` on the input before the compiled call.",
    "length": "Use a tensor of fixed size in place of the growing container.",
    "object": "Create the object once and use it again.",
}


def is_train_eval_switch(event: Event) -> bool:
    """Whether a recompile only makes a graph for evaluation beside that for training, or the reverse."""
    names = {changed.name.rpartition(".")[2] for changed in event.changed_inputs}
    return bool(names) and names <= {"grad_mode", "training"} and event.count == 1


def fix_for(event: Event) -> str:
    """Return advice on how to avoid this recompile, or "" if its guard suggests none."""
    return _FIXES.get(event.kind, "")


def _check_specialised_sizes(context: CheckContext, now: Shapes, before: Shapes) -> Outcomes:
    """Report sizes that were dynamic in the baseline, and are now specialised to one value.

    Sizes are matched by name. If the names changed too, there must be fewer dynamic and more specialised sizes.
    """
    known = {event.operation for event in before.specialised}
    new = [event for event in now.specialised if event.operation not in known]
    made_static = [event for event in new if event.operation in before.dynamic]
    if not made_static and len(now.dynamic) < len(before.dynamic) and len(now.specialised) > len(before.specialised):
        made_static = new
    consequence = "so each further value compiles again"
    fix = "This line needs the size as a Python number. Use tensor operations on it instead."
    first_on_each_line = {event.location: event for event in reversed(made_static)}
    for event in first_on_each_line.values():
        function, _, name = event.operation.partition(": ")
        yield context.finding(
            "recompiles",
            "size_specialised",
            f"A dynamic graph is now specialised on {quote(name)} in {quote(function)}, {consequence}.",
            event,
            fix=fix if event.line else "",
            subject=event.operation,
            acceptable=True,
        )
    on_shape = next((event for event in context.now.recompiles or () if event.kind == "shape"), None)
    if not made_static and on_shape and before.dynamic and not now.dynamic:
        message = f"No graph is dynamic any more, although the shapes vary, {consequence}."
        yield context.finding("recompiles", "no_longer_dynamic", message, on_shape, acceptable=True)


def _describe(context: CheckContext, event: Event, opening: str = "recompile") -> EventReport:
    """Return what to say of one recompile: when it happened, how often, and torch's reasons."""
    why, *others = (*event.details, "")
    phrase = opening
    if not context.of_a_command:
        phrase += f" on {describe_when(event.when)}"
    if event.count > 1:
        phrase += f", {event.count:g} times"
    details = tuple(f"Also: {other}." for other in others if other)
    return EventReport(phrase=f"{phrase}: {why}", details=details, fix=_FIXES.get(event.kind, ""))


def _check_steady_state(context: CheckContext) -> Outcomes:
    """Report calls that compile again, or give other values, when the same calls are replayed."""
    event, values = context.now.unsettled, context.now.values
    if event:
        report = _describe(context, event, "the same calls, replayed, compile again")
        yield context.finding(
            "recompiles",
            "never_settles",
            f"No steady state: {report.phrase}.",
            event,
            subject=subject_of(event),
            details=report.details,
            fix=report.fix,
        )
    if values is None:
        return
    places = [difference.place for difference in values.differences if difference.kind == "unrepeated"]
    if places:
        what = f"{describe_place(places[0])} changes from one pass to the next, although eager repeats it exactly"
        yield context.finding("recompiles", "unrepeatable", f"No steady state: {what}.", subject=places[0].path)


def judge(context: CheckContext) -> Outcomes:
    """Report new recompiles, a server's late compiles, sizes that are no longer dynamic, and unsteady calls."""
    now = context.now
    known = context.baseline.recompiles
    describe = functools.partial(_describe, context)
    after_ready = list(late_compiles.judge(context))
    yield from after_ready
    failures = [outcome for outcome in after_ready if isinstance(outcome, Finding) and outcome.severity == "fail"]
    reported_lines = {finding.location for finding in failures if finding.kind == "late_compile"}
    for outcome in judge_events(context, "recompiles", "recompile", now.recompiles, known, describe, list_repeats=True):
        if isinstance(outcome, Finding) and outcome.kind == "new_event" and outcome.location in reported_lines:
            continue  # the late compile on that line is this recompile
        yield outcome
    earlier = context.baseline.shapes
    if now.shapes and now.shapes.dynamic:
        yield from context.newer_than_the_baseline(earlier)
    if now.shapes and earlier:
        yield from _check_specialised_sizes(context, now.shapes, earlier)
    yield from _check_steady_state(context)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the number of recompiles, of a server's late compiles and of dynamic sizes."""
    if data.recompiles is not None:
        yield Headline(name="recompiles", value=total(data.recompiles))
    if data.late_compiles is not None:
        yield Headline(name=late_compiles.NAME, value=total(data.late_compiles))
    if data.shapes is not None:
        yield Headline(name="dynamic sizes", value=len(data.shapes.dynamic), higher_is_better=True)


CHECK = Check(
    name="recompiles",
    group=Group.COMPILED,
    judge=judge,
    headlines=headlines,
    figures=(
        Figures("recompiles", "observers.recompiles:read"),
        Figures("unsettled", "observers.recompiles:unsettled", optional=True),
        Figures("shapes", "observers.shapes:read"),
    ),
    canaries=(WASTEFUL_LINE, Canary("specialised", located=True)),
    needs=(*NEEDED_TO_TRACE, Trait.OWN_PROCESS),
    explains=COST_CHECKS,
)
