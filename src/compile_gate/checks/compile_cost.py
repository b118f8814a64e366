"""The `compile_cost` check: gates repeatable figures such as operators and guards, and reports compile time too."""

from collections.abc import Iterator
from typing import Any

from compile_gate.checks.plugin_checks import REFRESH_IF_MEANT
from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.amounts import Amount, diff
from compile_gate.checks.shared.check import (
    TIME_CHECKS,
    WASTEFUL,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, LookedAt, NotApplicable, NotMeasured, Outcomes
from compile_gate.checks.shared.known_events import unmatched
from compile_gate.config.checks import CompileCostRule
from compile_gate.schema.measurement import BaselineData, CompileCost
from compile_gate.schema.results import Figure
from compile_gate.schema.variants import Trait
from compile_gate.text.wording import quote


def _growth_from_fixed_breaks(context: CheckContext) -> float:
    """Return the factor by which the graphs may grow because graph breaks were fixed, or 1 if none was or one is new.

    The graphs can now capture what ran eagerly before, and inline a copy of a graph for each time that a call ran it.
    """
    before = context.before
    if not before or not before.compile_cost or before.graph_breaks is None or context.now.graph_breaks is None:
        return 1.0
    new, fixed = unmatched(context.now.graph_breaks, before.graph_breaks, reworded=context.torch_changed)
    if new or not fixed:
        return 1.0
    if before.coverage is None:
        return waivers.FIXED_BREAK.bound
    further_runs = max(0.0, before.coverage.graph_runs - before.compile_cost.graphs)
    copies = min(1 + further_runs, waivers.INLINED_BLOCKS.bound)
    ran_eagerly = (before.coverage.outside_ops or 0) / max(before.compile_cost.ops, 1)
    return waivers.FIXED_BREAK.bound * (copies + ran_eagerly)


def _where_operators_rose(now: CompileCost, before: CompileCost | None) -> dict[str, Any]:
    """Return the fields of a finding that say which operators rose, and on which line.

    A baseline may lack the counts. The line is then that of the most frequent operator, which need not have risen.
    """
    earlier = before.by_operator if before else None
    counts = now.by_operator or {}
    event = max(now.busiest, key=lambda event: counts[event.kind] - (earlier or {}).get(event.kind, 0), default=None)
    if event is None:
        return {}
    details = [f"This line has {event.count:g} of the {counts[event.kind]:g} {quote(event.kind)}.", *event.details]
    if event.location is None:
        details = list(event.details)
    if earlier is not None:
        details += diff(earlier, counts)
    fix = "Vectorize the loop, or compile only its body." if event.details else ""
    return {"at": event, "details": tuple(details), "fix": fix}


def _check_graph_size(context: CheckContext, now: CompileCost, before: CompileCost | None, growth: float) -> Outcomes:
    """Compare the captured operators and the guards with the baseline's. A rise by up to the factor `growth` passes."""
    rule = context.rules.compile_cost
    was_ops = was_guards = None
    if before:
        was_ops, was_guards = before.ops, before.guards
    ops = Amount("compile_cost", "captured operators", now.ops, was_ops, rule.tolerance, rule.floor, most=rule.max)
    yield from ops.judge(context, excused=ops.factor <= growth, **_where_operators_rose(now, before))
    guards = Amount(
        "compile_cost", "guards", now.guards, was_guards, rule.tolerance, rule.guards_floor, stands_in_for_time=True
    )
    torch_explains = context.torch_changed and guards.factor <= waivers.OTHER_VERSION.bound
    severity = "warn" if torch_explains else rule.severity
    yield from guards.judge(context, excused=guards.factor <= growth, severity=severity)


def _check_cacheability(context: CheckContext, now: CompileCost, before: CompileCost) -> Outcomes:
    """Warn if torch gives more reasons not to cache a graph than it did for the baseline.

    A reason may contain the user's own names, so a reason that only replaces another does not count as new.
    """
    if now.uncached is not None and before.uncached is not None and len(now.uncached) > len(before.uncached):
        yield context.finding(
            "compile_cost",
            "uncacheable",
            "A graph can no longer be cached, so each warm start repeats work on it.",
            details=tuple(f"torch says: {quote(reason)}" for reason in now.uncached if reason not in before.uncached),
            severity="warn",
            acceptable=True,
        )


def _same_machine(context: CheckContext) -> bool:
    return context.baseline.environment.hardware() == context.now.environment.hardware()


def _check_package(context: CheckContext, now: CompileCost, before: CompileCost | None) -> Outcomes:
    """Compare the size and the load time of a saved model with the baseline's and with their budgets."""
    rule = context.rules.compile_cost
    if now.package_bytes is None or now.load_s is None:
        if before and before.package_bytes and Trait.TORCH_KERNELS not in context.now.traits and not context.refreshing:
            yield NotMeasured(reason="its builder no longer saves a model", fix=REFRESH_IF_MEANT, is_error=True)
        return
    size = Amount(
        "compile_cost",
        "package size",
        now=now.package_bytes,
        before=before.package_bytes if before else None,
        tolerance=rule.package_tolerance,
        floor=rule.package_floor,
        unit="B",
        most=rule.max_package,
    )
    yield from size.judge(context, fix="Look for weights in a wider dtype, and for tensors that became constants.")
    if rule.time_severity == "off":
        return
    before_us = None
    if before and before.load_s is not None and _same_machine(context):
        before_us = before.load_s * 1e6
    load = Amount(
        "compile_cost",
        "load time",
        now=now.load_s * 1e6,
        before=before_us,
        tolerance=rule.time_tolerance,
        floor=rule.load_floor,
        unit="us",
        most=rule.max_load_time,
    )
    yield from load.judge(context, severity=rule.time_severity)


def _check_compile_time(context: CheckContext, now: CompileCost, before: CompileCost | None, growth: float) -> Outcomes:
    """Compare the time of a cold compile with the baseline's and with its budget. Any other is only reported."""
    rule = context.rules.compile_cost
    name = "compile time (cold)" if now.cold else "compile time (caches on)"
    if not now.cold and rule.max_time is not None and rule.time_severity != "off":
        yield NotMeasured(reason="`max_time` is for a cold compile, and this run kept its caches", fix="Pass `--cold`.")
    if not now.cold or rule.time_severity == "off":
        yield Figure(check="compile_cost", name=name, unit="us", now=now.time_s * 1e6)
        return
    before_us = None
    if before and before.cold and _same_machine(context):
        before_us = before.time_s * 1e6
    time = Amount(
        "compile_cost",
        name,
        now.time_s * 1e6,
        before_us,
        rule.time_tolerance,
        rule.time_floor,
        "us",
        most=rule.max_time,
    )
    yield from time.judge(context, excused=time.factor <= growth, severity=rule.time_severity)


def _ready_time(rule: CompileCostRule, caches: str, now_s: float, before_s: float | None, most: float | None) -> Amount:
    before_us = None if before_s is None else before_s * 1e6
    name = f"time until ready ({caches})"
    return Amount("compile_cost", name, now_s * 1e6, before_us, rule.time_tolerance, rule.time_floor, "us", most=most)


def warm_ready_time(rule: CompileCostRule, now_s: float, before_s: float | None) -> Amount:
    """Return a server's time until it is ready with warm caches, with its limits."""
    return _ready_time(rule, "warm", now_s, before_s, rule.max_ready_time)


def _check_ready_times(context: CheckContext, now: CompileCost, before: CompileCost | None) -> Outcomes:
    """Compare a server's times until it is ready with the baseline's and with their budgets."""
    rule = context.rules.compile_cost
    if rule.time_severity == "off":
        return
    was_warm = was_cold = None
    if before and _same_machine(context):
        was_warm, was_cold = before.ready_s, before.cold_ready_s
    if now.cold_ready_s is not None:
        cold = _ready_time(rule, "cold", now.cold_ready_s, was_cold, rule.max_cold_ready_time)
        yield from cold.judge(context, severity=rule.time_severity)
    elif now.ready_s is not None and rule.max_cold_ready_time is not None:
        reason = "`max_cold_ready_time` is for a cold start, and this run kept its caches"
        yield NotMeasured(reason=reason, fix="Pass `--cold`.")
    if now.ready_s is not None:
        yield from warm_ready_time(rule, now.ready_s, was_warm).judge(context, severity=rule.time_severity)


def judge(context: CheckContext) -> Outcomes:
    """Check graph size, package size, cacheability, compile time and a server's time until it is ready."""
    now, before = context.now.compile_cost, context.baseline.compile_cost
    if now is None:
        return
    if now.graphs:
        yield LookedAt(count=now.graphs, unit="graph")
    elif now.package_bytes is not None:  # an exported model is one graph, which Dynamo did not make
        yield LookedAt(count=1, unit="graph")
    else:
        yield NotApplicable(reason="Dynamo made no graph")
    yield from context.unrecorded("compile_cost", before)
    growth = _growth_from_fixed_breaks(context)
    yield from _check_graph_size(context, now, before, growth)
    yield from _check_package(context, now, before)
    if before:
        yield from _check_cacheability(context, now, before)
    yield from _check_compile_time(context, now, before, growth)
    yield from _check_ready_times(context, now, before)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the captured operators, the guards and any package's size."""
    if data.compile_cost:
        yield Headline(name="captured operators", value=data.compile_cost.ops)
        yield Headline(name="guards", value=data.compile_cost.guards)
        if data.compile_cost.package_bytes is not None:
            yield Headline(name="package size", value=data.compile_cost.package_bytes, unit="B")


CHECK = Check(
    name="compile_cost",
    group=Group.COST,
    judge=judge,
    headlines=headlines,
    figures=(Figures("compile_cost", "observers.compile_cost:read"),),
    canaries=(WASTEFUL, Canary("uncached", warns=True)),
    needs=(Trait.COMPILED, Trait.OWN_PROCESS),
    explains=("kernels", "host_work", "memory", *TIME_CHECKS),
    one_story=True,
)
