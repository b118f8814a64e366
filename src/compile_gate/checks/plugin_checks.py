"""The checks that plugins add. Their figures are plain data, so judging them runs no plugin's code."""

import re
from collections.abc import Iterator
from functools import partial

from compile_gate.checks import custom
from compile_gate.checks.shared.check import NEEDED_TO_REPLAY, Check, Group
from compile_gate.checks.shared.context import CheckContext, Headline, NotApplicable, NotMeasured, Outcomes
from compile_gate.schema.measurement import BaselineData
from compile_gate.text.wording import quote

# A problem is the same one in another rank or revision if only its numbers differ.
_NUMBER = re.compile(r"\b\d+([.,]\d+)*(e[+-]?\d+)?\b")
REFRESH_IF_MEANT = "If that is meant, run `compile-gate refresh`."


def _vanished(context: CheckContext, check: str, what: str, *, subject: str = "") -> Outcomes:
    """Report figures that only the baseline has. That is an error, except in the refresh that drops them."""
    if context.refreshing:
        message = f"The check {quote(check)} no longer reports {what}."
        yield context.finding(check, "metric_gone", message, subject=subject, severity="warn", acceptable=True)
    else:
        yield NotMeasured(reason=f"it no longer reports {what}", fix=REFRESH_IF_MEANT, is_error=True)


def _judge(context: CheckContext, check: str) -> Outcomes:
    """Report a plugin's problems, and compare its metrics with the baseline's and with their budgets."""
    if any(missing.check == check for missing in context.now.missing):
        return
    now, before = context.now.plugins.get(check), context.baseline.plugins.get(check)
    rule = context.rules.of_plugin(check)
    if now is None:
        yield NotApplicable(reason="it reports nothing for this case")
        if before:
            yield from _vanished(context, check, "anything for this case")
        return
    yield context.calls
    for problem in now.problems:
        yield context.finding(
            check,
            "plugin_problem",
            problem.message,
            subject=_NUMBER.sub("N", problem.message),
            fix=problem.fix,
            location=problem.location,
            code=problem.code,
        )
    earlier = before.metrics if before else {}
    for name, metric in now.metrics.items():
        yield from custom.check_metric(context, check, rule, name, metric, earlier.get(name))
    for name in sorted(earlier.keys() - now.metrics.keys()):
        yield from _vanished(context, check, quote(name), subject=name)
    for name in sorted(rule.metrics.keys() - now.metrics.keys() - earlier.keys()):
        reason = f"its rule has limits for {quote(name)}, which it does not report"
        yield NotMeasured(reason=reason, fix="Correct the name, or move the limits to an override.", is_error=True)


def check(name: str) -> Check:
    """Return the check that a plugin has added under this name."""
    return Check(name=name, group=Group.COST, judge=partial(_judge, check=name), needs=NEEDED_TO_REPLAY, one_story=True)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield each metric of each plugin's check."""
    for check_name, figures in data.plugins.items():
        for name, metric in figures.metrics.items():
            yield custom.headline(f"{check_name} {name}", metric)
