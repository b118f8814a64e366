"""The `recompiles` check: finds recompiles over the declared calls, and when the same calls are replayed."""

from collections.abc import Iterator

from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.checks.shared.known_events import judge_events, total
from compile_gate.checks.shared.value_messages import describe_place, describe_when
from compile_gate.schema.measurement import BaselineData, Event, Shapes
from compile_gate.schema.results import Finding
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
    for event in {event.location: event for event in reversed(made_static)}.values():
        function, _, name = event.operation.partition(": ")
        yield context.finding(
            "recompiles",
            f"A dynamic graph is now specialised on {quote(name)} in {quote(function)}, {consequence}.",
            event,
            fix="This line needs the size as a Python number. Use tensor operations on it instead."
            if event.line
            else "",
            subject=event.operation,
            acceptable=True,
        )
    on_shape = next((event for event in context.now.recompiles or () if event.kind == "shape"), None)
    if not made_static and on_shape and before.dynamic and not now.dynamic:
        message = f"No graph is dynamic any more, although the shapes vary, {consequence}."
        yield context.finding("recompiles", message, on_shape, acceptable=True)


def judge(context: CheckContext, check: str) -> Outcomes:
    """Report new recompiles, sizes that are no longer dynamic, and calls that never reach a steady state."""

    def describe(event: Event, opening: str = "Recompile") -> Finding:
        why, *others = (*event.details, "")
        when = "" if context.of_a_command else f" on {describe_when(event.when)}"
        times = f", {event.count:g} times" if event.count > 1 else ""
        return context.finding(
            "recompiles",
            f"{opening}{when}{times}: {why}.",
            event,
            details=tuple(f"Also: {other}." for other in others if other),
            fix=_FIXES.get(event.kind, ""),
        )

    now, before = context.now, context.before.recompiles if context.before else None
    yield from judge_events(context, "recompiles", "recompile", now.recompiles, before, describe)
    earlier = context.before.shapes if context.before else None
    if now.shapes and now.shapes.dynamic:
        yield from context.newer_than_the_baseline(earlier)
    if now.shapes and earlier:
        yield from _check_specialised_sizes(context, now.shapes, earlier)
    if now.unsettled:
        yield describe(now.unsettled, "No steady state: the same calls, replayed, compile again")
    differences = now.values.differences if now.values else ()
    if unrepeated := next((difference for difference in differences if difference.kind == "unrepeated"), None):
        message = "changes from one pass to the next, although eager repeats it exactly"
        yield context.finding("recompiles", f"No steady state: {describe_place(unrepeated.place)} {message}.")


def headlines(facts: BaselineData) -> Iterator[Headline]:
    """Yield the number of recompiles and of dynamic sizes."""
    if facts.recompiles is not None:
        yield Headline(name="recompiles", value=total(facts.recompiles))
    if facts.shapes is not None:
        yield Headline(name="dynamic sizes", value=len(facts.shapes.dynamic), higher_is_better=True)
