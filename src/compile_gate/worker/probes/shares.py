"""Each module's and line's share of a call's time, kernels and allocated memory."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from compile_gate.schema.sources import Share, Source, largest
from compile_gate.torch_compat import autograd, frames, inductor, kernel_sources, profiler, stretches
from compile_gate.worker import ranks, sources
from compile_gate.worker.probes import kernels
from compile_gate.worker.probes.profiled_pass import CLOCK_MARGIN_S
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import SEED

_MAX_REPEATS, _REPEAT_BUDGET_S, _LONG_PASS_S = 4, 0.08, 0.5
_MAX_SHARES = 20  # for each of time, kernels and memory


@dataclass(frozen=True)
class Running:
    """A label for the code that is running at one moment, to which cost is attributed.

    A fused kernel has several `sources`, one for each of its nodes, and they share its cost evenly.
    """

    sources: tuple[Source, ...]
    stack: tuple[frames.Frame, ...]
    in_a_graph: bool
    under_dynamo: bool
    in_backward: bool


@dataclass
class Cost:
    """The time, kernels and allocated memory that are attributed to one label."""

    host_us: float = 0.0
    device_us: float = 0.0
    kernels: float = 0.0
    allocated_bytes: float = 0.0


class _Labeller:
    """A callable that returns the `Running` label for a Python frame."""

    def __init__(self, replay: Replay) -> None:
        self._named = sources.Sources(replay.driver.workload_tensors)
        self._nodes = replay.observers.dynamo.nodes
        self._lines = kernel_sources.Lines(replay.observers.buffer_sources)

    def __call__(self, frame: FrameType) -> Running:
        callers = list(_frame_and_callers(frame))
        stack, module = sources.running(frame)
        keys = self._lines.running((caller.f_code.co_filename, caller.f_lineno) for caller in callers)
        nodes = [self._nodes[key] for key in keys if key in self._nodes]
        return Running(
            sources=tuple(self._named.of(stack, module, node) for node in nodes) or (self._named.of(stack, module),),
            stack=stack,
            in_a_graph=any(map(stretches.runs_a_graph, callers)),
            in_backward=any(map(autograd.runs_a_backward, callers)),
            under_dynamo=any(map(stretches.enters_dynamo, callers)),
        )


def _frame_and_callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _profile_pass(replay: Replay, cutter: stretches.Cutter[Running]) -> dict[Running, Cost]:
    """Profile one pass, and return its cost by label."""
    driver, cuda = replay.driver, replay.driver.device.type == "cuda"

    def run() -> None:
        time.sleep(CLOCK_MARGIN_S * cuda)
        for index in driver.one_pass(SEED):
            with cutter.cutting():
                driver.invoke(index)
        driver.synchronize()
        time.sleep(CLOCK_MARGIN_S * cuda)

    costs: dict[Running, Cost] = defaultdict(Cost)
    for stretch in cutter.record(run, cuda):
        cost = costs[stretch.label]
        cost.host_us += stretch.host_us
        cost.device_us += sum(span.us for span in profiler.without_waiting(stretch.device))
        if cuda:
            cost.kernels += len(stretch.device)
        else:
            cost.kernels += len(list(kernels.host_kernels(stretch.host)))
        cost.allocated_bytes += stretch.allocated_bytes
    return costs


def costs(replay: Replay) -> dict[Running, Cost]:
    """Return the cost of one pass by label. Each time is the minimum over several passes, unless a pass is long."""
    cutter = stretches.Cutter(_Labeller(replay), replay.observers.buffer_sources)
    began = time.monotonic()
    with inductor.cpp_kernels_visible():
        found = _profile_pass(replay, cutter)
        deadline = min(time.monotonic() + _REPEAT_BUDGET_S, began + _LONG_PASS_S)
        for _ in range(_MAX_REPEATS):
            if not ranks.on_any(time.monotonic() < deadline):
                break
            again = _profile_pass(replay, cutter)
            for label in again.keys() & found.keys():
                found[label].host_us = min(found[label].host_us, again[label].host_us)
                found[label].device_us = min(found[label].device_us, again[label].device_us)
    return found


def by_source(found: dict[Running, Cost], calls: int, on_device: bool) -> list[Share]:
    """Return each source's fraction of the time, and its kernels and allocated bytes per call."""
    sums: dict[tuple[Source, bool], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for label, cost in found.items():
        time_us = cost.host_us
        if on_device:
            time_us = cost.device_us
        figures = (time_us, cost.kernels, cost.allocated_bytes)
        for source in label.sources:
            total = sums[source, label.in_a_graph]
            total[:] = [old + new / len(label.sources) for old, new in zip(total, figures, strict=True)]
    whole_us = sum(total[0] for total in sums.values()) or 1
    return [
        Share(
            source=source,
            compiled=compiled,
            time=round(time_us / whole_us, 5),
            kernels=round(count / calls, 2),
            allocated_bytes=round(size / calls),
        )
        for (source, compiled), (time_us, count, size) in sums.items()
    ]


def read(replay: Replay) -> tuple[Share, ...]:
    """Return the largest shares overall, and the largest of each line.

    Every line is included, so that a later run can tell which of its lines are new.
    """
    driver = replay.driver
    found = by_source(costs(replay), len(driver.calls), driver.device.type == "cuda")
    of_each_line = {share.source.identity[1]: share for share in sorted(found, key=lambda share: share.time)}
    return tuple(dict.fromkeys((*largest(found, _MAX_SHARES), *of_each_line.values())))
