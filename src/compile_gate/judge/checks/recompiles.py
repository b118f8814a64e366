"""`recompiles`: over the declared calls, and when they are replayed."""

from collections.abc import Iterator

from compile_gate.judge.evidence import Evidence, Headline, Outcomes
from compile_gate.judge.known import judge_events, total
from compile_gate.judge.wording import describe_place, describe_when
from compile_gate.records.measurement import Event, Facts
from compile_gate.records.results import Finding

_FIXES = {
    "value": "Keep the changing number in a tensor, and update that in place.",
    "shape": "Pad to a fixed shape, or mark the dimension with `torch._dynamo.mark_dynamic`.",
    "attribute": "Create it before the first call, in `__init__`.",
    "dtype": "Convert the input before the compiled call.",
    "layout": "Call `.contiguous()` on the input before the compiled call.",
    "length": "Use a tensor of fixed size in place of the growing container.",
    "object": "Create the object once and use it again.",
}


def judge(evidence: Evidence, check: str) -> Outcomes:
    def describe(event: Event, opening: str = "Recompile") -> Finding:
        why, *others = (*event.details, "")
        times = f", {event.count:g} times" if event.count > 1 else ""
        return evidence.finding(
            "recompiles",
            f"{opening} on {describe_when(event.when)}{times}: {why}.",
            event,
            details=tuple(f"Also: {other}." for other in others if other),
            fix=_FIXES.get(event.kind, ""),
        )

    now, before = evidence.now, evidence.before.recompiles if evidence.before else None
    yield from judge_events(evidence, "recompiles", "recompile", now.recompiles, before, describe)
    if now.unsettled:
        yield describe(now.unsettled, "No steady state: the same calls, replayed, compile again")
    differences = now.values.differences if now.values else ()
    if unrepeated := next((each for each in differences if each.kind == "unrepeated"), None):
        message = "changes from one pass to the next, although eager repeats it exactly"
        yield evidence.finding("recompiles", f"No steady state: {describe_place(unrepeated.place)} {message}.")


def headlines(facts: Facts) -> Iterator[Headline]:
    if facts.recompiles is not None:
        yield Headline(name="recompiles", value=total(facts.recompiles))
