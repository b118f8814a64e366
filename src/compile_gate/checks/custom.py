"""The `custom` check: gates the metrics that the user's workload reports."""

from collections.abc import Iterator

from compile_gate.checks.shared.amounts import Amount
from compile_gate.checks.shared.check import (
    NEEDED_TO_REPLAY,
    WRONG,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, LookedAt, NotApplicable, Outcomes
from compile_gate.config.checks import CustomRule, MetricRule
from compile_gate.config.rules import layer
from compile_gate.schema.measurement import BaselineData
from compile_gate.text.wording import quote


def _rule_of(context: CheckContext, name: str) -> CustomRule:
    """Return the `custom` rule, with the settings for this one metric applied on top."""
    return layer(context.rules.custom, context.rules.custom.metrics.get(name, MetricRule()))


def judge(context: CheckContext) -> Outcomes:
    """Compare each metric with its baseline and budgets, and report one that is gone or declared differently."""
    now = context.now.custom
    if now is None:
        return
    yield LookedAt(count=len(now), unit="metric") if now else NotApplicable(reason="the workload has no `metrics`")
    before = (context.before.custom if context.before else None) or {}
    for name, metric in now.items():
        rule, earlier = _rule_of(context, name), before.get(name)
        if earlier and earlier.better != metric.better:
            message = (
                f"{quote(name)} was better when {earlier.better}, and is now declared better when {metric.better}."
            )
            yield context.finding("custom", "metric_direction_changed", message, subject=name, acceptable=True)
        if earlier and earlier.unit != metric.unit:
            earlier = None
        if context.before and not earlier:
            message = f"The baseline has no {quote(name)} in this unit, so it was not compared."
            yield context.finding("custom", "not_in_baseline", message, severity="warn", subject=name, acceptable=True)
        value, higher = earlier.value if earlier else None, metric.better == "higher"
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
        ).judge(context)
    for name in sorted(before.keys() - now.keys()):
        rule = _rule_of(context, name)
        if rule.min is None and rule.max is None:
            message, severity = f"{quote(name)} is no longer reported.", "warn"
        else:
            message, severity = f"{quote(name)} has a budget, and is no longer reported.", rule.severity
        yield context.finding("custom", "metric_gone", message, severity=severity, subject=name, acceptable=True)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield each of the user's metrics."""
    for name, metric in (data.custom or {}).items():
        higher = metric.better == "higher"
        yield Headline(name=f"metric {name}", value=metric.value, unit=metric.unit, higher_is_better=higher)


CHECK = Check(
    name="custom",
    group=Group.COST,
    judge=judge,
    headlines=headlines,
    figures=(Figures("custom", "probes.about:metrics"),),
    canaries=(WRONG,),
    needs=NEEDED_TO_REPLAY,
)
