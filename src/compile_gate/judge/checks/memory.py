"""`memory`: what a call needs, which large weights would hide, and the peak with them."""

from collections.abc import Iterator

from compile_gate.judge import waivers
from compile_gate.judge.amounts import Amount
from compile_gate.judge.checks.kernels import AUTOTUNED
from compile_gate.judge.evidence import Evidence, Headline, Outcomes
from compile_gate.judge.programs import same_graph_autotuned
from compile_gate.records.measurement import Facts
from compile_gate.records.quantities import show


def _floor_of_a_command(evidence: Evidence, was_peak: float) -> float:
    rule = evidence.rules.memory
    if "floor" in rule.model_fields_set:
        return rule.floor
    return min(max(was_peak, waivers.SMALL_SCRIPT_MEMORY.bound), waivers.SCRIPT_MEMORY.bound)


def _tuning_explains(evidence: Evidence, amount: Amount) -> bool:
    """Other kernels change only what a call needs, so that sets the room for the peak too."""
    before = evidence.before
    if not (before and before.memory and amount.before is not None and same_graph_autotuned(evidence.now, before)):
        return False
    return amount.now - amount.before < (waivers.TUNED_MEMORY.bound - 1) * before.memory.working_bytes


def _leak(evidence: Evidence, now: float, before: float | None) -> Outcomes:
    rule = evidence.rules.memory
    yield from evidence.newer_than_the_baseline(before)
    fix = "Something holds on to each call's tensors. A tensor that is kept without `.detach()` holds its whole graph."
    if now or before:
        leak = Amount("memory", "memory that each call leaks", now, before, rule.tolerance, rule.leak_floor, "B")
        yield from leak.judge(evidence, fix=fix)
    if before is None and now > rule.leak_floor:
        message = f"Each call leaks {show(now, 'B')}. A baseline takes that as normal."
        yield evidence.finding(
            "memory", message, severity="warn", fix="If it is state that an episode builds up, clear it in `reset=`."
        )


def judge(evidence: Evidence, check: str) -> Outcomes:
    now, before, rule = evidence.now.memory, evidence.before.memory if evidence.before else None, evidence.rules.memory
    if now is None:
        return
    yield evidence.calls
    yield from evidence.unrecorded("memory", before)
    was_working, was_peak = (before.working_bytes, before.peak_bytes) if before else (None, None)
    if evidence.of_a_command:
        floor = _floor_of_a_command(evidence, was_peak or 0)
        peak = Amount("memory", "peak memory", now.peak_bytes, was_peak, rule.tolerance, floor, "B", most=rule.max)
        yield from peak.judge(evidence)
        return
    working = Amount("memory", "memory per call", now.working_bytes, was_working, rule.tolerance, rule.floor, "B")
    peak = Amount("memory", "peak memory", now.peak_bytes, was_peak, rule.tolerance, rule.floor, "B", most=rule.max)
    for amount in (working, peak):
        fields = AUTOTUNED if _tuning_explains(evidence, amount) else {}
        yield from amount.judge(evidence, **fields)
    if now.leaked_bytes is not None:
        yield from _leak(evidence, now.leaked_bytes, before.leaked_bytes if before else None)


def headlines(facts: Facts) -> Iterator[Headline]:
    if facts.memory:
        if "command" not in facts.definition:
            yield Headline(name="memory per call", value=facts.memory.working_bytes, unit="B")
        yield Headline(name="peak memory", value=facts.memory.peak_bytes, unit="B")
        if facts.memory.leaked_bytes is not None:
            yield Headline(name="memory that each call leaks", value=facts.memory.leaked_bytes, unit="B")
