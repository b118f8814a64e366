"""`baseline`: a case needs one, and what differs from it beside the code is said."""

from collections.abc import Iterator

from compile_gate.judge.evidence import Evidence, Headline, LookedAt, Outcomes
from compile_gate.records.measurement import Facts, differences
from compile_gate.records.wording import quote


def judge(evidence: Evidence, check: str) -> Outcomes:
    now, before = evidence.now, evidence.before
    yield LookedAt(count=1, unit="case")
    if before is None:
        if evidence.refreshing:
            return
        yield evidence.finding(
            "baseline", "There is no baseline yet.", fix="Record one with `compile-gate refresh`.", acceptable=True
        )
        return
    changes = {
        "The case's definition": differences(before.definition, now.definition),
        "The environment": differences(before.environment.software(), now.environment.software()),
    }
    for what, moved in changes.items():
        if moved and not evidence.refreshing:
            message = f"{what} differs from the baseline's, and was still compared: {', '.join(map(quote, moved))}."
            yield evidence.finding("baseline", message, severity="info", acceptable=True)


def headlines(facts: Facts) -> Iterator[Headline]:
    yield from ()
