"""The places where the host waits for the GPU. The profiler gives the count, and torch's sync debug mode the lines."""

from collections import Counter

from compile_gate.schema.measurement import Event
from compile_gate.torch_compat import frames
from compile_gate.worker.probes.replay import Replay

_WAITS = ("StreamSynchronize", "DeviceSynchronize", "EventSynchronize", "CtxSynchronize")


def read(replay: Replay) -> tuple[Event, ...]:
    """Return the syncs per call at each line. Syncs that only the profiler saw have no line."""
    seen = replay.profiled()
    total = sum(span.name == "cudaMemcpy" or any(wait in span.name for wait in _WAITS) for span in seen.api)
    counts = Counter(seen.sync_lines) + Counter({None: max(0, total - len(seen.sync_lines))})
    return tuple(
        frames.event([frame] if frame else [], "sync", count=seen.per_call(times)) for frame, times in counts.items()
    )
