"""Whole-build figures from the profiled pass: where the time goes, and how much of the work is compiled."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from compile_gate.schema.measurement import Coverage, CudaGraphs, Profile
from compile_gate.torch_compat.profiler import Span, without_waiting
from compile_gate.worker.observers import cudagraphs
from compile_gate.worker.probes import kernels, memory
from compile_gate.worker.probes.replay import BlindError, Replay


def _in_optimizers(spans: Sequence[Span]) -> Iterator[Span]:
    """Yield the outermost profiler spans of optimizers, FSDP and gloo."""
    for span in spans:
        if span.name.startswith(("Optimizer.", "FSDP::", "gloo:")):
            yield span
        else:
            yield from _in_optimizers(span.children)


def summary(replay: Replay) -> Profile:
    """Return the profiled pass's times and counts per call, and its memory."""
    seen = replay.profiled()
    peak_bytes = None
    with suppress(BlindError):
        peak_bytes = memory.peaks(replay).peak_bytes
    in_optimizers = list(_in_optimizers(seen.host))
    device_us, launches, reserved_bytes = None, None, None
    if replay.driver.device.type == "cuda":
        device_us = seen.per_call(sum(span.us for span in without_waiting(seen.device)), 1)
        launches = seen.per_call(seen.launches)
        reserved_bytes = torch.cuda.max_memory_reserved()
    return Profile(
        wall_us=seen.per_call(sum(session.wall_us for session in seen.sessions), 1),
        host_self_us=seen.per_call(sum(span.us for span in seen.host), 1),
        events=seen.per_call(sum(session.events for session in seen.sessions), 1),
        device_us=device_us,
        launches=launches,
        peak_bytes=peak_bytes,
        reserved_bytes=reserved_bytes,
        operators=seen.per_call(sum(1 for _ in kernels.host_kernels(seen.host))),
        optimizer_operators=seen.per_call(sum(1 for _ in kernels.host_kernels(in_optimizers, outside_only=True))),
    )


def coverage(replay: Replay) -> Coverage:
    """Return how many graphs run per call, and which operators run outside them."""
    seen = replay.profiled()
    outside = list(kernels.host_kernels(seen.host, outside_only=True))
    return Coverage(
        graph_runs=seen.per_call(seen.dynamo_runs + seen.replays),
        outside_ops=seen.per_call(len(outside)),
        outside=kernels.counts_per_call(outside, seen),
    )


def cuda_graphs(replay: Replay) -> CudaGraphs:
    """Return the CUDA graph replays per call, and the reasons for skips and partitions."""
    seen = replay.profiled()
    return cudagraphs.summarize(replay.observers.graph_notes, seen.per_call(seen.replays))
