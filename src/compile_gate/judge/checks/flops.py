"""`flops`: the arithmetic of a call."""

from collections.abc import Iterator

from compile_gate.judge.amounts import Amount
from compile_gate.judge.evidence import Evidence, Headline, Outcomes
from compile_gate.records.measurement import Facts
from compile_gate.records.wording import quote


def judge(evidence: Evidence, check: str) -> Outcomes:
    now, before, rule = evidence.now.flops, evidence.before.flops if evidence.before else None, evidence.rules.flops
    if now is None:
        return
    yield evidence.calls
    yield from evidence.unrecorded("flops", before)
    earlier = before.per_call if before else None
    amount = Amount("flops", "FLOPs", now.per_call, earlier, rule.tolerance, rule.floor, "FLOP", most=rule.max)
    uncounted = (f"Not counted: {', '.join(map(quote, now.uncounted))}.",) if now.uncounted else ()
    yield from amount.judge(evidence, details=uncounted)


def headlines(facts: Facts) -> Iterator[Headline]:
    if facts.flops:
        yield Headline(name="FLOPs", value=facts.flops.per_call, unit="FLOP")
