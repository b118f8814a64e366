"""`custom`: the user's own figures."""

from collections.abc import Iterator

from compile_gate.judge.amounts import Amount
from compile_gate.judge.evidence import Evidence, Headline, LookedAt, NotApplicable, Outcomes
from compile_gate.records.checks import Custom, MetricRule
from compile_gate.records.measurement import Facts
from compile_gate.records.rules import layer
from compile_gate.records.wording import quote


def _rule_of(evidence: Evidence, name: str) -> Custom:
    return layer(evidence.rules.custom, evidence.rules.custom.metrics.get(name, MetricRule()))


def judge(evidence: Evidence, check: str) -> Outcomes:
    now = evidence.now.custom
    if now is None:
        return
    yield LookedAt(count=len(now), unit="metric") if now else NotApplicable(reason="the workload has no `metrics`")
    before = (evidence.before.custom if evidence.before else None) or {}
    for name, metric in now.items():
        rule, earlier = _rule_of(evidence, name), before.get(name)
        if earlier and earlier.better != metric.better:
            message = (
                f"{quote(name)} was better when {earlier.better}, and is now declared better when {metric.better}."
            )
            yield evidence.finding(check, message, subject=f"direction of {name}", acceptable=True)
        if earlier and earlier.unit != metric.unit:
            earlier = None
        if evidence.before and not earlier:
            message = f"The baseline has no {quote(name)} in this unit, so it was not compared."
            yield evidence.finding(check, message, severity="warn", subject=f"unit of {name}", acceptable=True)
        value, higher = earlier.value if earlier else None, metric.better == "higher"
        yield from Amount(
            check, quote(name), metric.value, value, rule.tolerance, rule.floor, metric.unit, higher, rule.max, rule.min
        ).judge(evidence)
    for name in sorted(before.keys() - now.keys()):
        rule = _rule_of(evidence, name)
        if rule.min is None and rule.max is None:
            message, severity = f"{quote(name)} is no longer reported.", "warn"
        else:
            message, severity = f"{quote(name)} has a budget, and is no longer reported.", rule.severity
        yield evidence.finding(check, message, severity=severity, subject=f"loss of {name}", acceptable=True)


def headlines(facts: Facts) -> Iterator[Headline]:
    for name, metric in (facts.custom or {}).items():
        higher = metric.better == "higher"
        yield Headline(name=f"metric {name}", value=metric.value, unit=metric.unit, higher_is_better=higher)
