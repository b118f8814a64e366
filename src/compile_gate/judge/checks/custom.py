"""`custom`: the user's own figures."""

from compile_gate.judge.amounts import Amount
from compile_gate.judge.evidence import Evidence, Outcomes
from compile_gate.records.rules import MetricRule, layer
from compile_gate.records.wording import quote


def judge(evidence: Evidence) -> Outcomes:
    now = evidence.now.custom
    if now is None:
        return
    before = (evidence.before.custom if evidence.before else None) or {}
    for name, metric in now.items():
        rule = layer(evidence.rules.custom, evidence.rules.custom.metrics.get(name, MetricRule()))
        earlier = before.get(name)
        if earlier and earlier.unit != metric.unit:
            earlier = None
        if evidence.before and not earlier:
            message = f"The baseline has no {quote(name)} in this unit, so it was not compared."
            yield evidence.finding("custom", message, severity="warn", acceptable=True)
        value = earlier.value if earlier else None
        higher = metric.better == "higher"
        yield from Amount(
            "custom",
            quote(name),
            metric.value,
            value,
            rule.tolerance,
            rule.floor,
            metric.unit,
            higher,
            rule.max,
            rule.min,
        ).judge(evidence)
    for name in sorted(before.keys() - now.keys()):
        yield evidence.finding("custom", f"{quote(name)} is no longer reported.", severity="warn", acceptable=True)
