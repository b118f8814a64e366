"""`fallback`: code that was meant to be compiled and runs eagerly, in whole or in part."""

from compile_gate.judge.amounts import Amount, diff
from compile_gate.judge.evidence import Evidence, Outcomes

_FAULTS = {
    "raised": ("The compiled build raises where the eager one runs.", ""),
    "limit": (
        "Dynamo hit its recompile limit, and runs the function eagerly from there on.",
        "Keep what changes between calls in a tensor, or make it change less often.",
    ),
    "suppressed": (
        "The compiler failed, the error was suppressed, and the code runs eagerly.",
        "Turn `suppress_errors` off, and fix the error.",
    ),
    "nothing": (
        "No compiled graph ran: the calls fall back to eager.",
        "Call what was compiled: `module(x)`, not `module.forward(x)` or another of its methods.",
    ),
}


def judge(evidence: Evidence) -> Outcomes:
    now, rule = evidence.now, evidence.rules.fallback
    for event in now.fallbacks:
        message, fix = _FAULTS[event.kind]
        details = event.details
        if event.kind == "limit":
            details = (f"On {details[0]}: {'; '.join(details[1:])}.",)
        elif event.kind == "nothing" and (details or now.graph_breaks or len(now.fallbacks) > 1):
            fix = ""
        elif event.kind == "suppressed" and event.location in {each.location for each in now.graph_breaks or ()}:
            fix = "Move that operation out of the compiled function."  # Dynamo itself swallowed the error
        elif event.kind == "raised" and any("overwritten" in detail for detail in details):
            fix = "Clone an output of a CUDA graph before keeping it: the next call overwrites it."
        yield evidence.finding("fallback", message, event, details=details, fix=fix)
    if now.coverage is None:
        return
    before = evidence.before.coverage if evidence.before else None
    yield from evidence.unrecorded("fallback", before)
    fewer_graphs = before is not None and now.coverage.graph_runs < before.graph_runs
    tolerance, floor = (
        0.0 if fewer_graphs and key not in rule.model_fields_set else getattr(rule, key)
        for key in ("tolerance", "floor")
    )
    outside = before.outside_ops if before else None
    amount = Amount(
        "fallback", "operators outside graphs", now.coverage.outside_ops, outside, tolerance, floor, most=rule.max
    )
    yield from amount.judge(
        evidence,
        excused=bool(now.fallbacks),
        details=diff(before.outside, now.coverage.outside) if before else (),
        fix="A compiled part is bypassed: look for a direct `.forward()`, or a lost `compile`." if fewer_graphs else "",
    )
