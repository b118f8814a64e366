"""The `fallback` check: finds code that was meant to be compiled but runs eagerly, in whole or in part."""

from collections.abc import Iterator
from typing import Any

from compile_gate.checks import graph_breaks
from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.amounts import Amount, diff
from compile_gate.checks.shared.check import (
    COST_CHECKS,
    EAGER_PROFILE,
    PROFILE,
    WASTEFUL,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.checks.shared.known_events import EventReport, judge_events, total
from compile_gate.checks.shared.value_messages import describe_when
from compile_gate.schema.finding_kinds import FindingKind
from compile_gate.schema.measurement import BaselineData, Coverage, Event, Measurement, Region
from compile_gate.schema.results import Finding
from compile_gate.schema.variants import Trait
from compile_gate.text.quantities import show
from compile_gate.text.wording import listed, plural, quote

# For each kind of event: the finding's kind, its message and its fix.
_FAULTS: dict[str, tuple[FindingKind, str, str]] = {
    "raised": ("compiled_raises", "The compiled build raises where the eager one runs.", ""),
    "unexported": (
        "export_failed",
        "The model cannot be exported for these calls.",
        "A branch on a tensor's value needs `torch.cond` or `torch.where`, and a size that varies `dynamic_shapes=`.",
    ),
    "unsupported": ("export_failed", "The model cannot be exported for these calls.", ""),
    "limit": (
        "recompile_limit",
        "Dynamo hit its recompile limit, and runs the function eagerly from there on.",
        "Keep what changes between calls in a tensor, or make it change less often.",
    ),
    "suppressed": (
        "suppressed_error",
        "The compiler failed, the error was suppressed, and the code runs eagerly.",
        "Turn `suppress_errors` off, and fix the error.",
    ),
    "nothing": (
        "nothing_compiled",
        "No compiled graph ran: the calls fall back to eager.",
        "Call what was compiled: `module(x)`, not `module.forward(x)` or another of its methods.",
    ),
}


_BREAK_THAT_RAISES = "fullgraph: "  # begins the cause that a worker gives for it
_LOST_COMPILE_FIX = "Look for a lost `torch.compile`, or for a call of the original in place of the compiled one."

# With fewer operators outside graphs than this, a case is too small for its eager share to mean much.
_FEW_OPERATORS = 20


def describe_fault(context: CheckContext, event: Event, ranks: tuple[int, ...] = ()) -> Finding:
    """Return the finding for one fallback event, with the fix that suits its cause."""
    now, details = context.now, event.details
    kind, message, fix = _FAULTS[event.kind]
    break_locations = {graph_break.location for graph_break in now.graph_breaks or ()}
    if event.kind == "limit" and not context.of_a_command:
        details = (f"On {describe_when(event.when)}: {'; '.join(details)}.",)
    elif event.kind == "nothing" and (details or now.graph_breaks or len(now.fallbacks or ()) > 1):
        fix = ""
    elif event.kind == "suppressed" and event.location in break_locations:
        fix = "Move that operation out of the compiled function."  # Dynamo itself swallowed the error
    elif event.output_overwritten:
        fix = "Clone an output of a CUDA graph before keeping it: the next call overwrites it."
    elif event.operation.startswith(_BREAK_THAT_RAISES):
        message = "A graph break raises, as it does under `fullgraph=True`."
        graph_break = Event(kind=event.operation.removeprefix(_BREAK_THAT_RAISES), code=event.code)
        fix = graph_breaks.fix_for(graph_break) or "Do what Dynamo cannot trace before the compiled call."
    elif event.kind == "raised" and event.operation:
        details = (*details, f"It is {quote(event.operation)}.")
    return context.finding(
        "fallback", kind, message, event, subject=event.operation, details=details, fix=fix, ranks=ranks
    )


def is_break_that_raises(finding: Finding) -> bool:
    return finding.kind == "compiled_raises" and finding.subject.startswith(_BREAK_THAT_RAISES)


def is_compiler_crash(finding: Finding) -> bool:
    """Whether the compiler, or the code that it generated, raised an exception."""
    return finding.kind == "compiled_raises" and bool(finding.subject) and not is_break_that_raises(finding)


def lost_a_graph(context: CheckContext) -> bool:
    """Whether a call runs compiled graphs less often than it did in the baseline."""
    now, before = context.now.coverage, context.baseline.coverage
    return now is not None and before is not None and now.graph_runs < before.graph_runs


def mostly_eager(now: Measurement) -> Finding | None:
    """Return a warning if most operators run outside compiled graphs, since a baseline would record that as normal.

    An optimizer's many small operators do not count here, since it is normal to leave it uncompiled.
    """
    if now.fallbacks or not now.coverage or not now.eager_profile or not now.eager_profile.operators:
        return None
    assert now.coverage.outside_ops is not None
    outside = now.coverage.outside_ops
    if now.profile:
        outside -= now.profile.optimizer_operators
    if outside < _FEW_OPERATORS or 2 * outside <= now.eager_profile.operators - now.eager_profile.optimizer_operators:
        return None
    return Finding(
        check="fallback",
        kind="mostly_eager",
        severity="warn",
        message=(
            f"The case mostly runs eagerly: {show(now.coverage.outside_ops)} operators per call run outside compiled "
            f"graphs, where the eager build runs {show(now.eager_profile.operators)} in all."
        ),
        details=(f"Most often: {', '.join(map(quote, list(now.coverage.outside)[:4]))}.",),
        fix="Its baseline takes that as normal. Look at its graph breaks, and at what is left outside `torch.compile`.",
    )


def _stem(region: Region) -> str:
    """Return the name of a region without the suffix that tells it from others of the same function."""
    return region.name.partition("[")[0]


def _successor(gone: Region, now: Coverage, before: Coverage) -> Region | None:
    """Return the region that now does the work of one that is gone, if there is one.

    It has the same graph; or it is new and has compiled that code as one of its parts; or it is of the same function,
    and no fewer operators run in graphs, as when two blocks come to share a graph.
    """
    names_before = {region.name for region in before.regions or ()}
    compiles_as_much = (now.inside_ops or 0) >= (before.inside_ops or 0)
    for region in now.regions or ():
        has_it_as_a_part = region.name not in names_before and _stem(gone) in region.parts
        has_merged = _stem(region) == _stem(gone) and compiles_as_much
        if region.graph_hash == gone.graph_hash or has_it_as_a_part or has_merged:
            return region
    return None


def _check_regions(context: CheckContext, now: Coverage, before: Coverage | None) -> Outcomes:
    """Fail each region of the baseline that is gone, unless another region has taken over its work.

    The regions of tests come and go with their tests, so `_lost_callables` looks at those.
    """
    if before is None or before.regions is None or now.regions is None or context.now.fallbacks:
        return
    names_now = {region.name for region in now.regions}
    for region in before.regions:
        if region.name in names_now or "::" in region.name:
            continue
        fields: dict[str, Any] = {"subject": region.name, "acceptable": True}
        successor = _successor(region, now, before)
        if successor:
            message = f"The region {quote(region.name)} is gone, and {quote(successor.name)} does its work."
            yield context.finding("fallback", "region_replaced", message, severity="info", **fields)
        else:
            message = f"The region {quote(region.name)} is no longer compiled, or no longer called."
            yield context.finding("fallback", "region_gone", message, fix=_LOST_COMPILE_FIX, **fields)


def _lost_callables(now: Coverage, before: Coverage | None) -> list[str]:
    """Return the compiled callables that a test no longer calls, unless others have taken over their work."""
    if before is None or now.inside_ops is None or before.inside_ops is None:
        return []
    if len(now.callables) >= len(before.callables) or now.inside_ops >= before.inside_ops:
        return []
    return [name for name in before.callables if name not in now.callables]


def _check_ops_inside_graphs(context: CheckContext, now: Coverage, before: Coverage | None) -> Outcomes:
    """Report a script that runs fewer operators inside compiled graphs than its baseline did.

    A smaller model lowers this count too, so a drop only warns unless little is left.
    """
    rule, earlier = context.rules.fallback, before.inside_ops if before else None
    if context.before and context.before.definition.get("command_calls") != context.now.definition.get("command_calls"):
        earlier = None  # the command was ended at another point
    lost = _lost_callables(now, before) if earlier else []
    if lost:
        message = f"No longer compiled, or no longer called: {listed([quote(name) for name in lost])}."
        subject = ", ".join(lost)
        yield context.finding(
            "fallback", "region_gone", message, subject=subject, fix=_LOST_COMPILE_FIX, acceptable=True
        )
    name, fix = "operators run in graphs", "If the command does as much as before, a part is no longer compiled."
    amount = Amount("fallback", name, now.inside_ops or 0, earlier, rule.tolerance, rule.floor, higher_is_better=True)
    severity = "warn" if amount.factor <= waivers.SHORTER_SCRIPT.bound else rule.severity
    yield from amount.judge(context, excused=bool(context.now.fallbacks or lost), severity=severity, fix=fix)


def _check_ops_outside_graphs(context: CheckContext, now: Coverage, before: Coverage | None) -> Outcomes:
    """Report a rise in the operators that run outside compiled graphs.

    If a call also runs fewer graphs, the default tolerance and floor do not apply.
    """
    assert now.outside_ops is not None
    rule = context.rules.fallback
    tolerance, floor, fix = rule.tolerance, rule.floor, ""
    if lost_a_graph(context):
        fix = "A compiled part is bypassed: look for a direct `.forward()`, or a lost `compile`."
        if "tolerance" not in rule.model_fields_set:
            tolerance = 0.0
        if "floor" not in rule.model_fields_set:
            floor = 0.0
    earlier = before.outside_ops if before else None
    details = diff(before.outside, now.outside) if before else ()
    amount = Amount("fallback", "operators outside graphs", now.outside_ops, earlier, tolerance, floor, most=rule.max)
    yield from amount.judge(context, excused=bool(context.now.fallbacks), details=details, fix=fix)


def _describe_runtime_fallback(event: Event) -> EventReport:
    return EventReport(
        phrase=f"node that falls back to {event.kind}: {quote(event.operation)}",
        fix="Use an operator or a dtype that the provider supports. `refresh` accepts a node that may stay there.",
    )


def _check_runtime_fallbacks(context: CheckContext) -> Outcomes:
    """Fail the nodes that another runtime newly runs elsewhere. Warn of all that a new baseline takes as normal."""
    now, before = context.now.runtime_fallbacks, context.baseline.runtime_fallbacks
    if not now and not before:
        return
    if context.before is not None and before is None:
        before = ()
    yield from judge_events(context, "fallback", "fallback node", now, before, _describe_runtime_fallback)
    if now and before is None:
        operators = listed(list(dict.fromkeys(quote(event.operation) for event in now)))
        message = f"The runtime falls back to {now[0].kind} for {plural(total(now), 'node')}: {operators}."
        fix = _describe_runtime_fallback(now[0]).fix
        yield context.finding("fallback", "runtime_fallback", message, now[0], severity="warn", fix=fix)


def judge(context: CheckContext) -> Outcomes:
    """Report fallback events, and a change in how many operators run compiled."""
    now = context.now
    for event in now.fallbacks or ():
        yield describe_fault(context, event)
    if now.coverage is None:
        return
    yield context.calls
    yield from _check_runtime_fallbacks(context)
    before = context.baseline.coverage
    yield from context.unrecorded("fallback", before)
    if now.coverage.outside_ops is None:
        yield from _check_regions(context, now.coverage, before)
        yield from _check_ops_inside_graphs(context, now.coverage, before)
        return
    warning = mostly_eager(now)
    if warning and (context.refreshing or before is None):
        yield warning
    yield from _check_ops_outside_graphs(context, now.coverage, before)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the operators inside and outside compiled graphs, whichever were counted, and any fallback nodes."""
    if data.coverage and data.coverage.inside_ops is not None:
        yield Headline(name="operators run in graphs", value=data.coverage.inside_ops, higher_is_better=True)
    if data.runtime_fallbacks is not None:
        yield Headline(name="fallback nodes", value=total(data.runtime_fallbacks))
    if data.coverage and data.coverage.outside_ops is not None:
        yield Headline(name="operators outside graphs", value=data.coverage.outside_ops)


CHECK = Check(
    name="fallback",
    group=Group.COMPILED,
    judge=judge,
    headlines=headlines,
    figures=(
        Figures("fallbacks", "observers.fallback:read"),
        Figures("runtime_fallbacks", "observers.fallback:in_the_runtime", optional=True),
        Figures("coverage", "probes.profile:coverage"),
        PROFILE,
        EAGER_PROFILE,
    ),
    canaries=(WASTEFUL, Canary("limit"), Canary("suppressed"), Canary("bypassed")),
    needs=(Trait.COMPILED,),
    explains=("recompiles", "cudagraphs", *COST_CHECKS),
    one_story=True,
)
