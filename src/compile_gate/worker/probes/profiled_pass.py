"""One steady-state pass under the profiler, whose results the counting probes share."""

import itertools
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from compile_gate.errors import GateError
from compile_gate.system import debug_log
from compile_gate.torch_compat import frames, hooks, inductor, logs, profiler
from compile_gate.torch_compat.cuda_graphs import held_peak_bytes, live_bytes
from compile_gate.worker import ranks
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.workload.driver import SEED, Driver

_ATTEMPTS = 5
# A pause at both ends of a session. Device events are timed on another clock, and the profiler drops those that
# seem to fall outside its session.
CLOCK_MARGIN_S = 0.002
# Triton and cuBLAS launch through the driver (cu...), torch through the runtime (cuda...).
LAUNCH = re.compile(r"cu(?:da)?(?:Launch(?:Cooperative)?Kernel|GraphLaunch)")


@dataclass(frozen=True)
class ProfiledPass:
    """The profiler's results for one pass.

    `sessions` has one entry for each call. `working_bytes` is the highest peak of memory that one call allocated.
    """

    sessions: list[profiler.Session]
    working_bytes: int
    sync_lines: list[frames.Frame | None]
    dynamo_runs: int
    replays: int
    captures: int

    @cached_property
    def host(self) -> list[profiler.Span]:
        """The top-level spans on the CPU, of all calls."""
        return list(itertools.chain.from_iterable(session.host for session in self.sessions))

    @cached_property
    def api(self) -> list[profiler.Span]:
        """The CUDA API calls, of all calls."""
        return list(itertools.chain.from_iterable(session.api for session in self.sessions))

    @cached_property
    def device(self) -> list[profiler.Span]:
        """The operations on the GPU, of all calls."""
        return list(itertools.chain.from_iterable(session.device for session in self.sessions))

    @cached_property
    def launches(self) -> int:
        """The number of kernel and CUDA graph launches in the pass."""
        return sum(bool(LAUNCH.match(span.name)) for span in self.api)

    def per_call(self, total: float, digits: int = 3) -> float:
        """Return `total` divided by the number of calls, rounded."""
        return round(total / len(self.sessions), digits)


@contextmanager
def _locating_syncs(lines: list[frames.Frame | None]) -> Iterator[None]:
    """Append to `lines` the user's line of each sync that torch's sync debug mode reports in this block."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def listen(message: Warning | str, *_: Any, **__: Any) -> None:
        if logs.is_sync_warning(str(message)):
            lines.append(frames.own(frames.live()))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = listen
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _attempt(driver: Driver, observers: Observers, trace_file: str | None) -> ProfiledPass:
    """Run one pass, with a separate profiler session for each call."""
    cuda = driver.device.type == "cuda"
    lines: list[frames.Frame | None] = []
    sessions = []
    peaks = [0]
    runs, replays, captures = observers.dynamo.runs, observers.captures.replays, observers.captures.captures

    def settle() -> None:
        if cuda:
            driver.synchronize()
            time.sleep(CLOCK_MARGIN_S)

    def run(index: int) -> object:
        if not cuda:
            return driver.invoke(index)
        with _locating_syncs(lines):
            return driver.invoke(index)

    for index in driver.one_pass(SEED):
        driver.synchronize()
        if cuda:
            before = live_bytes(driver.device)
            torch.cuda.reset_peak_memory_stats()
        session = profiler.record(partial(run, index), settle, cuda, trace_file)
        trace_file = None  # only the first call is traced
        if cuda:
            peaks.append(held_peak_bytes() - before)
        else:
            peaks += itertools.accumulate(session.allocations)
        sessions.append(session)
    return ProfiledPass(
        sessions=sessions,
        working_bytes=max(peaks),
        sync_lines=lines,
        dynamo_runs=observers.dynamo.runs - runs,
        replays=observers.captures.replays - replays,
        captures=observers.captures.captures - captures,
    )


def record(driver: Driver, observers: Observers, trace_file: str | None) -> ProfiledPass:
    """Profile one pass. Retry if the profiler lost device events, and raise `GateError` if it keeps losing them.

    Also retry if the pass captured a CUDA graph, whose launches and syncs would be counted. Inductor captures again
    when a static input has moved, which any change in the allocator's free blocks can cause. If every attempt captures,
    the workload itself does, and the attempt with the fewest captures counts.
    """
    hooks.require("profiler")
    complete: list[ProfiledPass] = []
    observers.dynamo.profiling = True
    try:
        with ExitStack() as contexts:
            contexts.enter_context(inductor.cpp_kernels_visible())
            contexts.enter_context(ranks.in_step())
            for _ in range(_ATTEMPTS):
                seen = _attempt(driver, observers, trace_file)
                lost_events = len(seen.device) < seen.launches or (seen.replays > 0 and not seen.launches)
                debug_log.log.debug("A profiled pass captured %d CUDA graphs.", seen.captures)
                if not lost_events:
                    complete.append(seen)
                if not ranks.on_any(lost_events or seen.captures > 0):
                    break
    finally:
        observers.dynamo.profiling = False
    if ranks.on_any(not complete):
        raise GateError("The profiler sees fewer device operations than launches. Is another profiler attached?")
    # Among equals the last attempt wins, since the trace file is its own.
    return min(reversed(complete), key=lambda seen: seen.captures)
