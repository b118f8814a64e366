"""`baseline`: a case needs one, and what differs from it beside the code is said."""

from compile_gate.judge.evidence import Evidence, Outcomes
from compile_gate.records.measurement import differences
from compile_gate.records.wording import quote


def judge(evidence: Evidence) -> Outcomes:
    now, before = evidence.now, evidence.before
    if before is None:
        yield evidence.finding(
            "baseline", "There is no baseline yet.", fix="Record one with `compile-gate refresh`.", acceptable=True
        )
        return
    changes = {
        "The case's definition": differences(before.definition, now.definition),
        "The environment": differences(before.environment.software(), now.environment.software()),
    }
    for what, moved in changes.items():
        if moved:
            message = f"{what} differs from the baseline's, and was still compared: {', '.join(map(quote, moved))}."
            yield evidence.finding("baseline", message, severity="info", acceptable=True)
