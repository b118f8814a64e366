"""The `cudagraphs` check: finds new gaps in CUDA graphs, graphs that are no longer replayed, and ones that multiply."""

from collections.abc import Iterator

from compile_gate.checks.shared.amounts import Amount
from compile_gate.checks.shared.check import (
    COST_CHECKS,
    NEEDED_TO_TRACE,
    PROFILE,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.checks.shared.known_events import EventReport, judge_events, total, unmatched
from compile_gate.schema.measurement import BaselineData, CudaGraphs, Event
from compile_gate.schema.variants import Trait
from compile_gate.text.wording import quote

_RECORDED = "recorded CUDA graphs"
_FIXES = (
    ("mutated", "Do not write to an input in place, or keep it at one address, as a buffer."),
    ("cpu", "Keep the tensor on the GPU, for instance with `register_buffer`."),
    ("devicecopy", "Keep the tensor on the GPU, for instance with `register_buffer`."),
    ("non gpu", "Keep the tensor on the GPU, for instance with `register_buffer`."),
    ("dynamic", "Pad to a fixed shape."),
)


def _judge_recorded(context: CheckContext, now: CudaGraphs, before: CudaGraphs | None) -> Outcomes:
    """Report recorded graphs that have multiplied. A case that begins to use CUDA graphs has nothing to compare."""
    if not now.recorded:
        return
    yield from context.newer_than_the_baseline(before.recorded if before else None)
    rule = context.rules.cudagraphs
    recorded_before = before.recorded if before and before.recorded else None
    amount = Amount("cudagraphs", _RECORDED, now.recorded, recorded_before, rule.tolerance, rule.floor)
    fix = "A graph is recorded and kept for each distinct shape. Pad the inputs to a few sizes."
    yield from amount.judge(context, fix=fix)


def judge(context: CheckContext) -> Outcomes:
    """Report new skips and partitions, replays that have stopped without one to explain it, and too many graphs."""

    def describe(event: Event) -> EventReport:
        what = "skip" if event.kind == "skip" else "partition"
        fix = next((fix for keyword, fix in _FIXES if keyword in event.operation.lower()), "")
        return EventReport(phrase=f"{what} of a CUDA graph: {quote(event.operation)}", fix=fix)

    now, before = context.now.cudagraphs, context.baseline.cudagraphs
    if now is None:
        return
    known = before.events if before else None
    yield from judge_events(context, "cudagraphs", "CUDA graph gap", now.events, known, describe)
    if before and before.replays_per_call and not now.replays_per_call and not unmatched(now.events, before.events)[0]:
        yield context.finding("cudagraphs", "no_replays", "No CUDA graph is replayed any more.", acceptable=True)
    yield from _judge_recorded(context, now, before)


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the number of skips and partitions, whether any CUDA graph is replayed, and how many are recorded."""
    if data.cudagraphs:
        yield Headline(name="CUDA graph gaps", value=total(data.cudagraphs.events))
        replays = float(data.cudagraphs.replays_per_call > 0)
        yield Headline(name="replays CUDA graphs", value=replays, higher_is_better=True)
        if data.cudagraphs.recorded:
            yield Headline(name=_RECORDED, value=data.cudagraphs.recorded)


CHECK = Check(
    name="cudagraphs",
    group=Group.COMPILED,
    judge=judge,
    headlines=headlines,
    figures=(Figures("cudagraphs", "probes.profile:cuda_graphs"), PROFILE),
    canaries=(Canary("mutating"), Canary("unpadded")),
    needs=(*NEEDED_TO_TRACE, Trait.CUDA),
    explains=("host_syncs", *COST_CHECKS),
    one_story=True,
)
