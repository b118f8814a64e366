"""What only `explain` asks for: all of a call's time by source, what each break leaves eager, and compile time."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

from compile_gate.schema.measurement import Anatomy, BreakCost, Event
from compile_gate.torch_compat import compile_times, frames
from compile_gate.worker.observers import breaks
from compile_gate.worker.probes import break_rates, shares
from compile_gate.worker.probes.replay import Replay

_MAX_SHARES = 1000


@dataclass
class _Break:
    event: Event
    lines: set[frames.Frame]  # that lead to it, and all those of the functions that Dynamo gave up on for it
    depth: int  # how many lines lead to it
    eager_us: float = 0.0


def _lines_of(code: CodeType) -> set[frames.Frame]:
    return {(code.co_filename, line) for _, _, line in code.co_lines() if line}


def _breaks(replay: Replay) -> list[_Break]:
    found = []
    for event, (_, compiles) in zip(break_rates.read(replay) or (), breaks.sites(replay.observers), strict=True):
        messages = (
            each for each in replay.observers.dynamo.breaks if frames.event(each.stack, "").location == event.location
        )
        lines = {line for each in messages if breaks.kind_of(each.text) == event.kind for line in each.stack}
        depth = len(lines)
        lines.update(*(_lines_of(each.original) for each in compiles if each.running is each.original))
        found.append(_Break(event, lines, depth))
    return found


def _charge(found: Sequence[_Break], stack: Sequence[frames.Frame], time_us: float) -> None:
    """To the breaks that lie nearest to this eager code, by how often each is met."""
    nearness = [(len(each.lines.intersection(stack)), -each.depth) for each in found]
    nearest = [each for each, common in zip(found, nearness, strict=True) if common == max(nearness)]
    rates = [each.event.per_call or 1e-9 for each in nearest]
    for each, rate in zip(nearest, rates, strict=True):
        each.eager_us += time_us * rate / sum(rates)


def read(replay: Replay) -> Anatomy:
    """On a GPU the host runs ahead of the device, so each stretch counts with the longer of the two times."""
    costs = {
        label: dataclasses.replace(cost, host_us=max(cost.host_us, cost.device_us))
        for label, cost in shares.costs(replay).items()
    }
    whole_us, found = sum(cost.host_us for cost in costs.values()) or 1, _breaks(replay)
    for label, cost in costs.items():
        if label.under_dynamo and not label.in_a_graph and not label.in_backward:
            _charge(found, label.stack, cost.host_us)
    # What runs eagerly has an eager backward too, which is taken to be in proportion to its forward.
    eager = [(label.in_backward, cost.host_us) for label, cost in costs.items() if not label.in_a_graph]
    with_backward = sum(time_us for _, time_us in eager) / (sum(us for backward, us in eager if not backward) or 1)
    by_time = sorted(shares.by_source(costs, len(replay.driver.calls), on_device=False), key=lambda each: -each.time)
    return Anatomy(
        compiled_time=round(sum(cost.host_us for label, cost in costs.items() if label.in_a_graph) / whole_us, 4),
        shares=tuple(by_time[:_MAX_SHARES]),
        breaks=tuple(
            BreakCost(
                event=each.event,
                eager_time=round(each.eager_us * with_backward / whole_us, 4),
                page=compile_times.page_for_break(each.event.kind),
            )
            for each in found
        ),
        compiles=tuple(compile_times.by_frame()),
    )
