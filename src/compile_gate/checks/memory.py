"""The `memory` check: gates peak memory, leaks, and a call's own memory, which large weights would hide in the peak."""

from collections.abc import Iterator

from compile_gate.checks.shared import autotuning, waivers
from compile_gate.checks.shared.amounts import Amount
from compile_gate.checks.shared.check import (
    EAGER_PROFILE,
    GRAPH_SIZE,
    PROFILE,
    SHARES,
    TIME_CHECKS,
    WASTEFUL,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.variants import Trait
from compile_gate.text.quantities import show


def _floor_for_script(context: CheckContext, was_peak: float) -> float:
    """Return the bytes by which a script's peak may rise: the rule's floor if set, or else its old peak, clamped."""
    rule = context.rules.memory
    if "floor" in rule.model_fields_set:
        return rule.floor
    most = waivers.SCRIPT_MEMORY.bound
    return min(max(was_peak, most / 4), most)


def _check_leak(context: CheckContext, now: float, before: float | None) -> Outcomes:
    """Compare the bytes that each call leaks with the baseline's, or warn of a leak if the baseline has no figure."""
    rule = context.rules.memory
    yield from context.newer_than_the_baseline(before)
    fix = "Something holds on to each call's tensors. A tensor that is kept without `.detach()` holds its whole graph."
    if now or before:
        leak = Amount("memory", "memory that each call leaks", now, before, rule.tolerance, rule.leak_floor, "B")
        yield from leak.judge(context, fix=fix)
    if before is None and now > rule.leak_floor:
        message = f"Each call leaks {show(now, 'B')}. A baseline takes that as normal."
        yield context.finding(
            "memory",
            "leak",
            message,
            severity="warn",
            fix="If it is state that an episode builds up, clear it in `reset=`.",
        )


def judge(context: CheckContext) -> Outcomes:
    """Compare memory per call, peak memory and leaks with the baseline's. A script has only a peak."""
    now, before, rule = context.now.memory, context.baseline.memory, context.rules.memory
    if now is None:
        return
    yield context.calls
    yield from context.unrecorded("memory", before)
    was_working = was_peak = was_leaked = None
    if before:
        was_working, was_peak, was_leaked = before.working_bytes, before.peak_bytes, before.leaked_bytes
    if context.of_a_command:
        floor = _floor_for_script(context, was_peak or 0)
        peak = Amount("memory", "peak memory", now.peak_bytes, was_peak, rule.tolerance, floor, "B", most=rule.max)
        # Any test that is added may raise a pytest run's peak. The memory of its regions is judged test by test.
        severity: str = rule.severity
        most_for_tests = waivers.MEMORY_OF_TESTS.bound * max(was_peak or 0, waivers.SCRIPT_MEMORY.bound)
        if context.now.tests is not None and now.peak_bytes <= most_for_tests:
            severity = "warn"
        yield from peak.judge(context, severity=severity)
        return
    working = Amount("memory", "memory per call", now.working_bytes, was_working, rule.tolerance, rule.floor, "B")
    peak = Amount("memory", "peak memory", now.peak_bytes, was_peak, rule.tolerance, rule.floor, "B", most=rule.max)
    for amount in (working, peak):
        rise_bytes = amount.now - (amount.before or 0)
        if context.before and autotuning.explains_memory(context.now, context.before, rise_bytes):
            yield from amount.judge(context, severity="warn", fix=autotuning.EXPLANATION)
        else:
            yield from amount.judge(context)
    if now.leaked_bytes is not None:
        yield from _check_leak(context, now.leaked_bytes, was_leaked)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield memory per call, peak memory and the bytes that each call leaks, whichever the case has."""
    if data.memory:
        if "command" not in data.definition:
            yield Headline(name="memory per call", value=data.memory.working_bytes, unit="B")
        yield Headline(name="peak memory", value=data.memory.peak_bytes, unit="B")
        if data.memory.leaked_bytes is not None:
            yield Headline(name="memory that each call leaks", value=data.memory.leaked_bytes, unit="B")


CHECK = Check(
    name="memory",
    group=Group.COST,
    judge=judge,
    headlines=headlines,
    figures=(Figures("memory", "probes.memory:read", last=True), PROFILE, EAGER_PROFILE, GRAPH_SIZE, SHARES),
    canaries=(WASTEFUL, Canary("leaky")),
    needs=(Trait.TORCH_KERNELS,),
    explains=TIME_CHECKS,
    one_story=True,
)
