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
from compile_gate.schema.measurement import BaselineData, CustomMetric
from compile_gate.schema.results import Finding
from compile_gate.schema.variants import Trait
from compile_gate.text.wording import quote


def _for_metric(rule: CustomRule, name: str) -> CustomRule:
    """Return the rule, with the settings for this one metric applied on top."""
    return layer(rule, rule.metrics.get(name, MetricRule()))


def check_metric(
    context: CheckContext, check: str, rule: CustomRule, name: str, metric: CustomMetric, earlier: CustomMetric | None
) -> Outcomes:
    """Compare one metric with its baseline and its budgets, and report if it is declared differently."""
    if earlier and earlier.better != metric.better:
        message = f"{quote(name)} was better when {earlier.better}, and is now declared better when {metric.better}."
        yield context.finding(check, "metric_direction_changed", message, subject=name, acceptable=True)
    before = None
    if earlier and earlier.unit == metric.unit:
        before = earlier.value
    elif context.before:
        message = f"The baseline has no {quote(name)} in this unit, so it was not compared."
        yield context.finding(check, "not_in_baseline", message, severity="warn", subject=name, acceptable=True)
    rule = _for_metric(rule, name)
    amount = Amount(
        check,
        quote(name),
        now=metric.value,
        before=before,
        tolerance=rule.tolerance,
        floor=rule.floor,
        unit=metric.unit,
        higher_is_better=metric.better == "higher",
        most=rule.max,
        least=rule.min,
    )
    yield from amount.judge(context)


def _report_gone(context: CheckContext, name: str) -> Finding:
    """Return the finding for a metric that only the baseline has. It only warns unless the metric has a budget."""
    rule = _for_metric(context.rules.custom, name)
    if rule.min is None and rule.max is None:
        message, severity = f"{quote(name)} is no longer reported.", "warn"
    else:
        message, severity = f"{quote(name)} has a budget, and is no longer reported.", rule.severity
    return context.finding("custom", "metric_gone", message, severity=severity, subject=name, acceptable=True)


def judge(context: CheckContext) -> Outcomes:
    """Compare each metric with its baseline and budgets, and report one that is gone."""
    now, before = context.now.custom, context.baseline.custom or {}
    if now is None:
        return
    if now:
        yield LookedAt(count=len(now), unit="metric")
    else:
        yield NotApplicable(reason="the workload has no `metrics`")
    for name, metric in now.items():
        yield from check_metric(context, "custom", context.rules.custom, name, metric, before.get(name))
    for name in sorted(before.keys() - now.keys()):
        yield _report_gone(context, name)


def headline(name: str, metric: CustomMetric) -> Headline:
    return Headline(name=name, value=metric.value, unit=metric.unit, higher_is_better=metric.better == "higher")


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield each of the user's metrics."""
    for name, metric in (data.custom or {}).items():
        yield headline(f"metric {name}", metric)


CHECK = Check(
    name="custom",
    group=Group.COST,
    judge=judge,
    headlines=headlines,
    figures=(Figures("custom", "probes.about:metrics"),),
    canaries=(WRONG,),
    needs=(*NEEDED_TO_REPLAY, Trait.DECLARED),
)
