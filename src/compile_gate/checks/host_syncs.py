"""The `host_syncs` check: counts how often a call waits for the GPU, and finds the lines that wait."""

from collections.abc import Iterator

from compile_gate.checks.shared.check import (
    NEEDED_TO_PROFILE,
    PROFILE,
    TIME_CHECKS,
    WASTEFUL_LINE,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.checks.shared.known_events import EventReport, judge_events, total
from compile_gate.schema.measurement import BaselineData, Event
from compile_gate.schema.variants import Trait


def judge(context: CheckContext) -> Outcomes:
    """Report each wait for the GPU that is new or fixed since the baseline."""

    def describe(event: Event) -> EventReport:
        fix = "Keep the value on the device: `.item()`, `.cpu()`, `nonzero()` and copies from the host all wait."
        return EventReport(phrase=f"wait for the GPU, {event.count:g} per call", fix=fix)

    before = context.baseline.host_syncs
    yield from judge_events(context, "host_syncs", "host sync", context.now.host_syncs, before, describe)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the number of host syncs in a call."""
    if data.host_syncs is not None:
        yield Headline(name="host syncs", value=total(data.host_syncs))


CHECK = Check(
    name="host_syncs",
    group=Group.COMPILED,
    judge=judge,
    headlines=headlines,
    figures=(Figures("host_syncs", "probes.syncs:read"), PROFILE),
    canaries=(WASTEFUL_LINE,),
    needs=(Trait.CUDA, *NEEDED_TO_PROFILE),
    explains=("kernels", "host_work", *TIME_CHECKS),
)
