"""What the profiled pass says about a build as a whole: where its time goes, and how much of it is compiled."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from compile_gate.schema.measurement import Coverage, CudaGraphs, Profile
from compile_gate.torch_compat.profiler import Span, without_waiting
from compile_gate.worker.observers import cudagraphs
from compile_gate.worker.probes import kernels, memory
from compile_gate.worker.probes.replay import BlindError, Replay


def _in_optimizers(spans: Sequence[Span]) -> Iterator[Span]:
    for span in spans:
        yield from [span] if span.name.startswith(("Optimizer.", "FSDP::", "gloo:")) else _in_optimizers(span.children)


def summary(replay: Replay) -> Profile:
    seen, cuda = replay.profiled(), replay.driver.device.type == "cuda"
    peak_bytes = None
    with suppress(BlindError):
        peak_bytes = memory.peaks(replay).peak_bytes
    in_optimizers = list(_in_optimizers(seen.host))
    return Profile(
        wall_us=seen.per_call(sum(session.wall_us for session in seen.sessions), 1),
        host_self_us=seen.per_call(sum(span.us for span in seen.host), 1),
        events=seen.per_call(sum(session.events for session in seen.sessions), 1),
        device_us=seen.per_call(sum(span.us for span in without_waiting(seen.device)), 1) if cuda else None,
        launches=seen.per_call(seen.launches) if cuda else None,
        peak_bytes=peak_bytes,
        reserved_bytes=torch.cuda.max_memory_reserved() if cuda else None,
        threaded=any(session.threaded for session in seen.sessions),
        operators=seen.per_call(sum(1 for _ in kernels.host_kernels(seen.host))),
        optimizer_operators=seen.per_call(sum(1 for _ in kernels.host_kernels(in_optimizers, outside_only=True))),
    )


def summary_on_cuda(replay: Replay) -> Profile | None:
    """The judge of times wants it only on CUDA, to tell whether the GPU waits for the host."""
    return summary(replay) if replay.driver.device.type == "cuda" else None


def coverage(replay: Replay) -> Coverage:
    seen = replay.profiled()
    outside = list(kernels.host_kernels(seen.host, outside_only=True))
    return Coverage(
        graph_runs=seen.per_call(seen.dynamo_runs + seen.replays),
        outside_ops=seen.per_call(len(outside)),
        outside=kernels.counts_per_call(outside, seen),
    )


def cuda_graphs(replay: Replay) -> CudaGraphs:
    seen = replay.profiled()
    return cudagraphs.summarize(replay.observers.graph_notes, seen.per_call(seen.replays))
