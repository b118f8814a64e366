"""`recompiles`: over the declared calls, and when they are replayed."""

from compile_gate.judge.evidence import Evidence, Outcomes
from compile_gate.judge.known import judge_events
from compile_gate.records.measurement import Event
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


def judge(evidence: Evidence) -> Outcomes:
    def describe(event: Event, opening: str = "Recompile") -> Finding:
        when, why, *others = (*event.details, "", "")
        times = f", {event.count:g} times" if event.count > 1 else ""
        return evidence.finding(
            "recompiles",
            f"{opening} on {when}{times}: {why}.",
            event,
            details=tuple(f"Also: {other}." for other in others if other),
            fix=_FIXES.get(event.kind, ""),
        )

    now, before = evidence.now, evidence.before.recompiles if evidence.before else None
    yield from judge_events(evidence, "recompiles", "recompile", now.recompiles, before, describe)
    if now.unsettled:
        yield describe(now.unsettled, "No steady state: the same calls, replayed, compile again")
    for mismatch in [each for each in now.mismatches if each.check == "recompiles"][:1]:
        yield evidence.finding("recompiles", f"No steady state: {mismatch.where} {mismatch.message}.")
