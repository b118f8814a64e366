"""One profiler session as plain spans. The raw events are read directly, which is far quicker than torch's tree."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

CALL_RANGE = "compile_gate::call"


@dataclass
class Span:
    name: str
    start_ns: int
    end_ns: int
    children: list["Span"] = field(default_factory=list)

    @property
    def us(self) -> float:
        return (self.end_ns - self.start_ns) / 1e3


@dataclass(frozen=True)
class Session:
    """What happened during one call: trees of host operators, CUDA API calls, device operations, CPU allocations."""

    wall_us: float
    host: list[Span]
    api: list[Span]
    device: list[Span]
    allocations: list[int]
    events: int
    threaded: bool


def _nest(spans: list[Span]) -> list[Span]:
    roots: list[Span] = []
    open_spans: list[Span] = []
    for span in sorted(spans, key=lambda each: (each.start_ns, -each.end_ns)):
        while open_spans and (open_spans[-1].end_ns < span.end_ns or open_spans[-1].end_ns <= span.start_ns):
            open_spans.pop()
        (open_spans[-1].children if open_spans else roots).append(span)
        open_spans.append(span)
    return roots


def record(run: Callable[[], object], settle: Callable[[], None], cuda: bool, trace_file: str | None) -> Session:
    """Profile `run`. `settle` waits for the device, inside the session and outside the call."""
    with torch.autograd.profiler.profile(
        use_device="cuda" if cuda else None, use_kineto=True, profile_memory=not cuda
    ) as session:
        settle()
        with torch._C._profiler._RecordFunctionFast(CALL_RANGE):
            kept = run()
        settle()
    del kept
    if trace_file:
        session.export_chrome_trace(trace_file)
    results: Any = session.kineto_results
    events = sorted(results.events(), key=lambda event: event.start_ns())
    on_host = torch._C._autograd.DeviceType.CPU
    call = next(event for event in events if event.name() == CALL_RANGE and event.device_type() == on_host)
    threads: dict[int, list[Span]] = {}
    api, device, allocations = [], [], []
    for event in events:
        span = Span(event.name(), event.start_ns(), event.end_ns())
        if event.device_type() != on_host:
            if not event.is_user_annotation() and not span.name.startswith(("compile_gate::", "## ")):
                device.append(span)
        elif span.name == CALL_RANGE or not call.start_ns() <= span.start_ns <= call.end_ns():
            continue
        elif span.name == "[memory]":
            allocations.append(event.nbytes())
        elif span.name.startswith("cu") and "::" not in span.name:
            api.append(span)
        else:
            threads.setdefault(event.start_thread_id(), []).append(span)
    end_ns = max([call.end_ns(), *(span.end_ns for span in device)])
    elsewhere = [span for thread, spans in threads.items() if thread != call.start_thread_id() for span in spans]
    return Session(
        wall_us=(end_ns - call.start_ns()) / 1e3,
        host=[root for spans in threads.values() for root in _nest(spans)],
        api=api,
        device=device,
        allocations=allocations,
        events=sum(map(len, (api, device, *threads.values()))),
        threaded=any("::" in span.name for span in elsewhere),  # operators, and not the profiler's own overhead
    )


def host_bytes_kept(run: Callable[[], object]) -> int:
    """What `run` allocates for tensors on the host, less what it frees. Only blocks that a session saw count."""
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as session:
        torch._C._autograd._enable_record_function(False)  # only the allocations are wanted
        try:
            run()
        finally:
            torch._C._autograd._enable_record_function(True)
    results: Any = session.kineto_results
    on_host = torch._C._autograd.DeviceType.CPU
    return sum(
        each.nbytes() for each in results.events() if each.name() == "[memory]" and each.device_type() == on_host
    )
