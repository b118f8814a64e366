"""A profiler that splits a call into stretches, with a cut at every line of model code and of generated code."""

import bisect
import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar

import torch

from compile_gate.torch_compat import dynamo, frames, hooks, profiler
from compile_gate.torch_compat.autograd import runs_a_backward
from compile_gate.torch_compat.patches import replace
from compile_gate.torch_compat.profiler import Span

T = TypeVar("T")
_CUT = "compile_gate::cut"
_MAX_CUTS = 20_000  # a cut takes about 30 µs; whatever runs after this many cuts is left out
_AOT_RUNTIME = f"_aot_autograd{os.sep}runtime_wrappers.py"


@dataclass
class Stretch(Generic[T]):
    """What the CPU did between two cuts, and what that launched on the device."""

    label: T
    host_us: float
    host: list[Span] = field(default_factory=list)
    device: list[Span] = field(default_factory=list)
    allocated_bytes: int = 0


def runs_a_graph(frame: FrameType) -> bool:
    """Whether this frame runs a compiled graph, forward or backward."""
    code = frame.f_code
    is_backward = code.co_name == "backward" and code.co_filename.endswith(_AOT_RUNTIME)
    return is_backward or (code.co_name == "run" and code.co_filename == dynamo.__file__)


def enters_dynamo(frame: FrameType) -> bool:
    """Whether this frame is the wrapper that `torch.compile` puts around a function."""
    return frame.f_code.co_name == "compile_wrapper"


class Cutter(Generic[T]):
    """A line tracer that splits a profile into labelled stretches.

    `label` is given a frame, and returns the label of the stretch that starts there. It runs inside the cut, so its own
    time counts in no stretch. `generated` has the names of Inductor's generated modules.
    """

    def __init__(self, label: Callable[[FrameType], T], generated: Collection[str]) -> None:
        hooks.require("cost_by_line")
        self._label = label
        self._labels: list[T | None] = []
        self._cut = torch.compiler.disable(self._make_cut)
        # The cache is the outer wrapper, since this runs at every function call and its time counts in a stretch.
        self._has_lines = functools.cache(
            torch.compiler.disable(lambda file: frames.is_model_code(file) or Path(file).stem in generated)
        )
        for hook in (Cutter._on_call, Cutter._on_line, runs_a_graph, runs_a_backward):
            dynamo.never_compile(hook)

    def _make_cut(self, frame: FrameType | None) -> None:
        """End the current stretch, and start one at `frame` unless that is None."""
        if len(self._labels) <= _MAX_CUTS:
            with torch._C._profiler._RecordFunctionFast(_CUT):
                label = None
                if frame and len(self._labels) < _MAX_CUTS:
                    label = self._label(frame)
                self._labels.append(label)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._cut(frame.f_back)
        else:
            self._cut(frame)
        return self._on_line

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if len(self._labels) > _MAX_CUTS:
            return None
        if frame.f_code.co_name == "_call_impl" or runs_a_graph(frame) or runs_a_backward(frame):
            frame.f_trace_lines = False
            self._cut(frame)
            return self._on_line
        if self._has_lines(frame.f_code.co_filename):
            return self._on_line
        return None

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    @contextmanager
    def cutting(self) -> Iterator[None]:
        """Trace and cut the one call that the block makes.

        On a GPU, compiled backwards run on autograd's own thread, so that thread is traced too.
        """
        owner: Any = torch.autograd.function.BackwardCFunction
        apply, calling_thread = owner.apply, threading.current_thread()

        def apply_traced(*args: Any) -> Any:
            with ExitStack() as stack:
                if threading.current_thread() is not calling_thread:
                    stack.enter_context(self._tracing())
                return apply(*args)

        dynamo.never_compile(apply_traced)
        with ExitStack() as undo:
            undo.callback(self._cut, None)
            replace(undo, owner, "apply", apply_traced)
            undo.enter_context(self._tracing())
            yield

    def record(self, run: Callable[[], object], cuda: bool) -> list[Stretch[T]]:
        """Profile `run` and return its stretches. `run` must make each call within `cutting`."""
        self._labels.clear()
        with profiler.profiling(cuda=cuda, memory=True) as session:
            run()
        events = session.kineto_results.events()
        on_host = torch._C._autograd.DeviceType.CPU
        host, device = [], []
        for event in events:
            if event.device_type() == on_host or event.name() == "[memory]":
                host.append(event)
            elif cuda:
                device.append(event)
        cuts = sorted((event.start_ns(), event.end_ns()) for event in host if event.name() == _CUT)
        # A stretch begins where its cut ends, and ends where the next cut starts.
        begins = [end for _, end in cuts]
        ends = [start for start, _ in cuts[1:]]
        found: dict[int, Stretch[T]] = {}
        for index, (label, begin, end) in enumerate(zip(self._labels[:-1], begins, ends, strict=False)):
            if label is not None:
                found[index] = Stretch(label, host_us=(end - begin) / 1e3)
        launched_in = {}
        for event in host:
            name = event.name()
            index = bisect.bisect(begins, event.start_ns()) - 1
            if index not in found or name == _CUT:
                continue
            if name == "[memory]":
                is_on_the_gpu = event.device_type() != on_host
                if is_on_the_gpu == cuda and event.nbytes() > 0:  # freeing memory gives a negative size
                    found[index].allocated_bytes += event.nbytes()
            elif profiler.is_api_call(name):
                launched_in[event.correlation_id()] = found[index]
            elif event.end_ns() <= ends[index]:
                found[index].host.append(Span(name, event.start_ns(), event.end_ns()))
        for event in device:
            stretch = launched_in.get(event.correlation_id())
            if stretch and profiler.is_device_work(event):
                stretch.device.append(Span(event.name(), event.start_ns(), event.end_ns()))
        for stretch in found.values():
            stretch.host = profiler.nest(stretch.host)
        return list(found.values())
