"""`host_syncs`: how often a call waits for the device, and where."""

from compile_gate.judge.evidence import Evidence, Outcomes
from compile_gate.judge.known import judge_events
from compile_gate.records.measurement import Event
from compile_gate.records.results import Finding


def judge(evidence: Evidence) -> Outcomes:
    def describe(event: Event) -> Finding:
        return evidence.finding(
            "host_syncs",
            f"Wait for the GPU, {event.count:g} per call.",
            event,
            fix="Keep the value on the device: `.item()`, `.cpu()`, `nonzero()` and copies from the host all wait.",
        )

    before = evidence.before.host_syncs if evidence.before else None
    yield from judge_events(evidence, "host_syncs", "host sync", evidence.now.host_syncs, before, describe)
