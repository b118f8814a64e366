"""`memory`: what a call needs, which large weights would hide, and the peak with them."""

from collections.abc import Iterator

from compile_gate.judge.amounts import Amount
from compile_gate.judge.checks.kernels import autotuner_may_differ
from compile_gate.judge.evidence import Evidence, Headline, Outcomes
from compile_gate.records.measurement import Facts
from compile_gate.records.quantities import show

# A whole process's peak holds the compiler's own memory, and on a GPU the buffer with which Inductor times kernels.
_FLOOR_OF_A_COMMAND = 256 * 2**20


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
        floor = rule.floor if "floor" in rule.model_fields_set else _FLOOR_OF_A_COMMAND
        peak = Amount("memory", "peak memory", now.peak_bytes, was_peak, rule.tolerance, floor, "B", most=rule.max)
        yield from peak.judge(evidence)
        return
    working = Amount("memory", "memory per call", now.working_bytes, was_working, rule.tolerance, rule.floor, "B")
    peak = Amount("memory", "peak memory", now.peak_bytes, was_peak, rule.tolerance, rule.floor, "B", most=rule.max)
    # A change of dtype leaves the graph's size alone too, but moves memory by more than other kernels would.
    milder = autotuner_may_differ(evidence) if was_working and now.working_bytes < 1.5 * was_working else {}
    yield from working.judge(evidence, **milder)
    yield from peak.judge(evidence, **(milder if working.status == "worse" else {}))
    if now.leaked_bytes is not None:
        yield from _leak(evidence, now.leaked_bytes, before.leaked_bytes if before else None)


def headlines(facts: Facts) -> Iterator[Headline]:
    if facts.memory:
        if "command" not in facts.definition:
            yield Headline(name="memory per call", value=facts.memory.working_bytes, unit="B")
        yield Headline(name="peak memory", value=facts.memory.peak_bytes, unit="B")
        if facts.memory.leaked_bytes is not None:
            yield Headline(name="memory that each call leaks", value=facts.memory.leaked_bytes, unit="B")
