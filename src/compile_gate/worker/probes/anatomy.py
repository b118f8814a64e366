"""The probe for `explain`: a call's time by source line, the eager time due to each break, and compile times."""

import dataclasses
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import CodeType

import numpy as np

from compile_gate.schema.measurement import Anatomy, BreakCost, Event
from compile_gate.torch_compat import compile_times, frames, logs
from compile_gate.worker.observers import breaks
from compile_gate.worker.probes import break_rates, shares
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import SEED, Driver

_MAX_SHARES = 1000
_UNPROFILED_PASSES = 3


@dataclass
class _Break:
    """A graph break, with the lines and the eager time that are attributed to it."""

    event: Event
    lines: set[frames.Frame]  # the lines that lead to it, and all lines of the functions that Dynamo skipped for it
    depth: int  # how many lines lead to it
    eager_us: float = 0.0


def _lines_of(code: CodeType) -> set[frames.Frame]:
    return {(code.co_filename, line) for _, _, line in code.co_lines() if line}


def _breaks(replay: Replay) -> list[_Break]:
    """Return each graph break with its rate per call and its lines."""
    found = []
    for event, (_, compiles) in zip(break_rates.read(replay) or (), breaks.sites(replay.observers), strict=True):
        lines: set[frames.Frame] = set()
        for message in replay.observers.dynamo.breaks:
            is_at_the_site = frames.event(message.stack, "").location == event.location
            if is_at_the_site and logs.graph_break(message.text).kind == event.kind:
                lines.update(message.stack)
        depth = len(lines)
        for frame in compiles:
            if frame.running is frame.original:
                lines |= _lines_of(frame.original)
        found.append(_Break(event, lines, depth))
    return found


def _attribute_eager_time(found: Sequence[_Break], stack: Sequence[frames.Frame], time_us: float) -> None:
    """Add the time of the eager code at `stack` to the nearest breaks, in proportion to how often each is hit."""
    nearness = [(len(graph_break.lines.intersection(stack)), -graph_break.depth) for graph_break in found]
    nearest = [graph_break for graph_break, common in zip(found, nearness, strict=True) if common == max(nearness)]
    rates = [graph_break.event.per_call or 1e-9 for graph_break in nearest]
    for graph_break, rate in zip(nearest, rates, strict=True):
        graph_break.eager_us += time_us * rate / sum(rates)


def _unprofiled_pass_us(driver: Driver) -> float:
    """Return the time that the calls of one pass take without the profiler."""
    seconds = 0.0
    for index in driver.one_pass(SEED):
        driver.synchronize()
        began = time.perf_counter()
        driver.invoke(index)
        driver.synchronize()
        seconds += time.perf_counter() - began
    return 1e6 * seconds


def host_scale(costs: Collection[shares.Cost], pass_us: float) -> float:
    """Return the factor on the host's profiled times, at most 1, with which the pieces of a pass add up to `pass_us`.

    Each piece counts with the longer of its host time and its device time.
    """
    host_us, device_us = np.array([[cost.host_us for cost in costs], [cost.device_us for cost in costs]])
    scales = np.geomspace(1e-4, 1, 200)
    totals_us = [np.maximum(scale * host_us, device_us).sum() for scale in scales]
    return float(np.interp(pass_us, totals_us, scales))


def _costs(replay: Replay) -> dict[shares.Running, shares.Cost]:
    """Return the cost of each piece of code, with its part in the time of a pass as `host_us`.

    On a GPU the host runs ahead of the device, so a piece counts with the longer of its two times. The profiler slows
    only the host. Unless that is taken out, the launches of small kernels outweigh the kernels that take the time.
    """
    costs = shares.costs(replay)
    if replay.driver.device.type != "cuda":
        return costs
    scale = host_scale(costs.values(), min(_unprofiled_pass_us(replay.driver) for _ in range(_UNPROFILED_PASSES)))
    return {
        label: dataclasses.replace(cost, host_us=max(scale * cost.host_us, cost.device_us))
        for label, cost in costs.items()
    }


def read(replay: Replay) -> Anatomy:
    """Return the breakdown of a call's time that `explain` shows."""
    costs = _costs(replay)
    whole_us = sum(cost.host_us for cost in costs.values()) or 1
    found = _breaks(replay)
    for label, cost in costs.items():
        if label.under_dynamo and not label.in_a_graph and not label.in_backward:
            _attribute_eager_time(found, label.stack, cost.host_us)
    # Eager code has an eager backward too, whose time is assumed to be proportional to that of its forward.
    eager = [(label.in_backward, cost.host_us) for label, cost in costs.items() if not label.in_a_graph]
    eager_us = sum(time_us for _, time_us in eager)
    eager_forward_us = sum(time_us for in_backward, time_us in eager if not in_backward)
    with_backward = eager_us / (eager_forward_us or 1)
    by_time = sorted(shares.by_source(costs, len(replay.driver.calls), on_device=False), key=lambda share: -share.time)
    return Anatomy(
        compiled_time=round(sum(cost.host_us for label, cost in costs.items() if label.in_a_graph) / whole_us, 4),
        shares=tuple(by_time[:_MAX_SHARES]),
        breaks=tuple(
            BreakCost(
                event=graph_break.event,
                eager_time=round(graph_break.eager_us * with_backward / whole_us, 4),
                page=compile_times.page_for_break(graph_break.event.kind),
            )
            for graph_break in found
        ),
        compiles=tuple(compile_times.by_frame(replay.observers.began_s)),
    )
