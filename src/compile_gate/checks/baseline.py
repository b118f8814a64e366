"""The `baseline` check: requires a baseline, and reports a changed case definition or environment."""

from collections.abc import Iterator

from compile_gate.checks.shared.context import CheckContext, Headline, LookedAt, Outcomes
from compile_gate.schema.measurement import BaselineData, differences
from compile_gate.text.wording import quote


def judge(context: CheckContext, check: str) -> Outcomes:
    """Report a missing baseline, or note how the case's definition and the software differ from the baseline's."""
    now, before = context.now, context.before
    yield LookedAt(count=1, unit="case")
    if before is None:
        if context.refreshing:
            return
        yield context.finding(
            "baseline", "There is no baseline yet.", fix="Record one with `compile-gate refresh`.", acceptable=True
        )
        return
    changes = {
        "The case's definition": differences(before.definition, now.definition),
        "The environment": differences(before.environment.software(), now.environment.software()),
    }
    for what, changed in changes.items():
        if changed and not context.refreshing:
            message = f"{what} differs from the baseline's, and was still compared: {', '.join(map(quote, changed))}."
            yield context.finding("baseline", message, severity="info", acceptable=True)


def headlines(facts: BaselineData) -> Iterator[Headline]:
    """Yield nothing, since this check has no figures."""
    yield from ()
