"""Profiler sessions as plain spans. The raw events are read directly, which is far quicker than torch's tree."""

import bisect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_gate.torch_compat import hooks
from compile_gate.torch_compat.dynamo import GRAPH_RANGE

CALL_RANGE = "compile_gate::call"
_COMPILED_REGIONS = (GRAPH_RANGE, "## Call CompiledFxGraph", "Pregraph bytecode", "TorchDynamo Cache Lookup")
_AUTOGRAD_BOOKKEEPING = ("CompiledFunctionBackward", "AccumulateGrad")
# Kernels that spin until the other ranks arrive: NCCL's, NVSHMEM's, and those of symmetric memory in torch 2.14.
# Only the start of a name counts, since Inductor names its own kernels after the collectives beside them.
_WAITS_FOR_PEERS = re.compile(
    r"""(void\ )? (\(anonymous\ namespace\)::)?
    ( nccl[A-Z] | nvshmem | (barrier|sync|alltoall|broadcast)_on_stream_kernel
    | c10d::(symmetric_memory|nccl_extension|nvshmem_extension)::
    | (one|two)_shot_all_reduce_kernel | multimem_\w+_kernel )""",
    re.VERBOSE,
)


@dataclass
class Span:
    """A named interval of a profile, with the spans nested inside it."""

    name: str
    start_ns: int
    end_ns: int
    children: list["Span"] = field(default_factory=list)

    @property
    def us(self) -> float:
        """Return the duration in microseconds."""
        return (self.end_ns - self.start_ns) / 1e3


@dataclass(frozen=True)
class Session:
    """The profile of one call: trees of CPU operators, CUDA API calls, device operations and CPU allocations."""

    wall_us: float
    host: list[Span]
    api: list[Span]
    device: list[Span]
    allocations: list[int]
    events: int


def nest(spans: list[Span]) -> list[Span]:
    """Add each span to the children of the span that encloses it, and return the outermost spans."""
    roots: list[Span] = []
    open_spans: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start_ns, -span.end_ns)):
        while open_spans and (open_spans[-1].end_ns < span.end_ns or open_spans[-1].end_ns <= span.start_ns):
            open_spans.pop()
        if open_spans:
            open_spans[-1].children.append(span)
        else:
            roots.append(span)
        open_spans.append(span)
    return roots


def is_compiled_region(span: Span) -> bool:
    """Whether a span is the run of a compiled graph, or Dynamo's work before it."""
    return span.name.startswith(_COMPILED_REGIONS)


def is_autograd_bookkeeping(span: Span) -> bool:
    """Whether a span is autograd's node for a compiled backward, or for adding up a gradient."""
    return span.name.endswith(_AUTOGRAD_BOOKKEEPING)


def is_device_work(event: Any) -> bool:
    """Whether a device event is real work, and not just a CPU range that the profiler draws over its kernels."""
    return not event.is_user_annotation() and not event.name().startswith(("compile_gate::", "## "))


def without_waiting(device: Iterable[Span]) -> list[Span]:
    """Return the spans without kernels that wait for other ranks, whose time only shows how late those ranks were."""
    return [span for span in device if not _WAITS_FOR_PEERS.match(span.name)]


def is_api_call(name: str) -> bool:
    """Whether an event's name is that of a CUDA API call."""
    return name.startswith("cu") and "::" not in name


@contextmanager
def _without_operator_events() -> Iterator[None]:
    """Keep the profiler from recording operators within the block."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


def profiling(*, cuda: bool, memory: bool) -> Any:
    """Return a session of torch's profiler. It always records the CPU, and with `cuda` the GPU too."""
    device = None
    if cuda:
        device = "cuda"
    return torch.autograd.profiler.profile(use_device=device, use_kineto=True, profile_memory=memory)


def record(run: Callable[[], object], settle: Callable[[], None], cuda: bool, trace_file: str | None) -> Session:
    """Profile `run`. `settle` waits for the device, inside the session and outside the call."""
    with profiling(cuda=cuda, memory=not cuda) as session:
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
            if is_device_work(event):
                device.append(span)
        elif span.name == CALL_RANGE or not call.start_ns() <= span.start_ns <= call.end_ns():
            continue
        elif span.name == "[memory]":
            allocations.append(event.nbytes())
        elif is_api_call(span.name):
            api.append(span)
        else:
            threads.setdefault(event.start_thread_id(), []).append(span)
    end_ns = max([call.end_ns(), *(span.end_ns for span in device)])
    roots: list[Span] = []
    for spans in threads.values():
        roots += nest(spans)
    return Session(
        wall_us=(end_ns - call.start_ns()) / 1e3,
        host=roots,
        api=api,
        device=device,
        allocations=allocations,
        events=sum(map(len, (api, device, *threads.values()))),
    )


@dataclass(frozen=True)
class Launched:
    """The names of one call's CUDA API calls, and the device operations that they led to."""

    api: list[str] = field(default_factory=list)
    device: list[Span] = field(default_factory=list)


@contextmanager
def marking_a_call() -> Iterator[None]:
    """Mark the block as one call for `launched_by_calls`. CPU operators are not recorded, since it needs none."""
    with torch._C._profiler._RecordFunctionFast(CALL_RANGE), _without_operator_events():
        yield


def launched_by_calls(run: Callable[[], object]) -> list[Launched]:
    """Profile `run`, and return what was launched during each call that it marks with `marking_a_call`.

    Launches count from any thread and on any stream, whenever their kernels then ran.
    """
    hooks.require("profiler")
    with profiling(cuda=True, memory=False) as session:
        run()
    results: Any = session.kineto_results
    events = results.events()
    on_host = torch._C._autograd.DeviceType.CPU
    host = [event for event in events if event.device_type() == on_host]
    calls = sorted((event.start_ns(), event.end_ns()) for event in host if event.name() == CALL_RANGE)
    found = [Launched() for _ in calls]
    launched_in = {}  # the call, by the correlation id of each launch in it
    for event in host:
        index = bisect.bisect(calls, event.start_ns(), key=lambda call: call[0]) - 1
        if is_api_call(event.name()) and index >= 0 and event.start_ns() <= calls[index][1]:
            launched_in[event.correlation_id()] = found[index]
            found[index].api.append(event.name())
    for event in events:
        if event.device_type() != on_host and event.correlation_id() in launched_in and is_device_work(event):
            launched_in[event.correlation_id()].device.append(Span(event.name(), event.start_ns(), event.end_ns()))
    return found


def host_bytes_kept(run: Callable[[], object]) -> int:
    """Return the bytes of CPU tensors that `run` allocates, less those that it frees.

    Only blocks whose allocation a profiler session saw are counted.
    """
    with profiling(cuda=False, memory=True) as session, _without_operator_events():
        run()
    results: Any = session.kineto_results
    on_host = torch._C._autograd.DeviceType.CPU
    return sum(
        event.nbytes() for event in results.events() if event.name() == "[memory]" and event.device_type() == on_host
    )
