"""`host_syncs`: how often a call waits for the device, and where."""

from collections.abc import Iterator

from compile_gate.judge.evidence import Evidence, Headline, Outcomes
from compile_gate.judge.known import judge_events, total
from compile_gate.records.measurement import Event, Facts
from compile_gate.records.results import Finding


def judge(evidence: Evidence, check: str) -> Outcomes:
    def describe(event: Event) -> Finding:
        return evidence.finding(
            "host_syncs",
            f"Wait for the GPU, {event.count:g} per call.",
            event,
            fix="Keep the value on the device: `.item()`, `.cpu()`, `nonzero()` and copies from the host all wait.",
        )

    before = evidence.before.host_syncs if evidence.before else None
    yield from judge_events(evidence, "host_syncs", "host sync", evidence.now.host_syncs, before, describe)


def headlines(facts: Facts) -> Iterator[Headline]:
    if facts.host_syncs is not None:
        yield Headline(name="host syncs", value=total(facts.host_syncs))
