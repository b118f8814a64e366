"""One steady pass under the profiler, from which the counting probes read."""

import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from compile_gate.measure import frames
from compile_gate.measure.internals import inductor, profiler
from compile_gate.measure.internals.dynamo import Watch
from compile_gate.measure.probes import kernels, memory, syncs
from compile_gate.measure.workload.driver import SEED, Driver
from compile_gate.records.errors import GateError
from compile_gate.records.measurement import Coverage, Event, Kernels, Memory, Profile

_ATTEMPTS = 3
_MAX_FAMILIES = 60
# The profiler drops device events whose time, on another clock, falls outside its session.
_CLOCK_MARGIN_S = 0.002


@dataclass(frozen=True)
class Observed:
    profile: Profile
    kernels: Kernels
    memory: Memory
    coverage: Coverage
    syncs: tuple[Event, ...]
    replays_per_call: float


def _per_call(names: list[str], calls: int) -> dict[str, float]:
    ranked = sorted(Counter(names).items(), key=lambda item: (-item[1], item[0]))
    if rest := ranked[_MAX_FAMILIES:]:
        ranked[_MAX_FAMILIES:] = [("(others)", sum(count for _, count in rest))]
    return {name: round(count / calls, 3) for name, count in ranked}


def _attempt(driver: Driver, watch: Watch, captures: memory.Captures, trace_file: str | None) -> Observed | None:
    cuda = driver.device.type == "cuda"
    lines: list[frames.Frame | None] = []
    sessions, working = [], 0
    runs, replays = watch.runs, captures.replays

    def settle() -> None:
        if cuda:
            driver.synchronize()
            time.sleep(_CLOCK_MARGIN_S)

    def run(index: int) -> object:
        with syncs.locating(lines) if cuda else nullcontext():
            return driver.invoke(index)

    for index in driver.one_pass(SEED):
        driver.synchronize()
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        before = memory.requested_bytes("current") if cuda else 0
        session = profiler.record(partial(run, index), settle, cuda, trace_file if index == 0 else None)
        working = max(working, memory.requested_bytes("peak") - before if cuda else memory.peak_of(session.allocations))
        sessions.append(session)
    calls = len(sessions)
    host = [span for session in sessions for span in session.host]
    api = [span for session in sessions for span in session.api]
    device = [span for session in sessions for span in session.device]
    launches = kernels.launches(api)
    if cuda and (len(device) < launches or (captures.replays > replays and not launches)):
        return None
    names = [kernels.family(span.name) for span in device] if cuda else list(kernels.host_kernels(host))
    outside = list(kernels.host_kernels(host, outside_only=True))
    working += captures.pool_bytes
    peak = working + memory.resident_bytes(driver.holdings, driver.device)
    return Observed(
        profile=Profile(
            wall_us=round(sum(session.wall_us for session in sessions) / calls, 1),
            host_self_us=round(sum(span.us for span in host) / calls, 1),
            events=round(sum(session.events for session in sessions) / calls, 1),
            device_us=round(sum(span.us for span in device) / calls, 1) if cuda else None,
            launches=round(launches / calls, 3) if cuda else None,
            peak_bytes=peak,
            reserved_bytes=torch.cuda.max_memory_reserved() if cuda else None,
            threaded=any(session.threaded for session in sessions),
        ),
        kernels=Kernels(
            per_call=round(len(names) / calls, 3),
            launches_per_call=round(launches / calls, 3) if cuda else None,
            families=_per_call(names, calls),
        ),
        memory=Memory(peak_bytes=peak, working_bytes=working),
        coverage=Coverage(
            graph_runs=round((watch.runs - runs + captures.replays - replays) / calls, 3),
            outside_ops=round(len(outside) / calls, 3),
            outside=_per_call(outside, calls),
        ),
        syncs=syncs.sites(lines, syncs.count(api), calls),
        replays_per_call=round((captures.replays - replays) / calls, 3),
    )


def observe(driver: Driver, watch: Watch, captures: memory.Captures, trace_file: str | None) -> Observed:
    watch.profiling = True
    try:
        with inductor.cpp_kernels_visible():
            for _ in range(_ATTEMPTS):
                if observed := _attempt(driver, watch, captures, trace_file):
                    return observed
    finally:
        watch.profiling = False
    raise GateError("The profiler sees fewer device operations than launches. Is another profiler attached?")
