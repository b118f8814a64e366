"""The places where the host waits for the GPU. The profiler gives the count, and torch's sync debug mode the lines."""

from collections import Counter

from compile_gate.schema.measurement import Event
from compile_gate.torch_compat import frames
from compile_gate.worker.probes.replay import Replay

_WAITS = ("StreamSynchronize", "DeviceSynchronize", "EventSynchronize", "CtxSynchronize")


def _is_wait(api_call: str) -> bool:
    return api_call == "cudaMemcpy" or any(wait in api_call for wait in _WAITS)


def read(replay: Replay) -> tuple[Event, ...]:
    """Return the syncs per call at each line. Syncs that only the profiler saw have no line."""
    seen = replay.profiled()
    counts = Counter(seen.sync_lines)
    without_line = sum(_is_wait(span.name) for span in seen.api) - len(seen.sync_lines)
    if without_line > 0:
        counts[None] += without_line
    return tuple(frames.event_at(line, "sync", count=seen.per_call(times)) for line, times in counts.items())
