"""Where the host waits for the device. The profiler gives the count, and torch's debug mode the lines."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from compile_gate.measure import frames
from compile_gate.measure.internals.profiler import Span
from compile_gate.records.measurement import Event

_WAITS = ("StreamSynchronize", "DeviceSynchronize", "EventSynchronize", "CtxSynchronize")


def count(api: Sequence[Span]) -> int:
    return sum(span.name == "cudaMemcpy" or any(wait in span.name for wait in _WAITS) for span in api)


@contextmanager
def locating(lines: list[frames.Frame | None]) -> Iterator[None]:
    """Append the user's line of each sync that torch notices."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def listen(message: Warning | str, *_: Any, **__: Any) -> None:
        if "called a synchronizing" in str(message):
            lines.append(frames.own(frames.live()))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = listen
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def sites(lines: Sequence[frames.Frame | None], total: int, calls: int) -> tuple[Event, ...]:
    """Syncs per call at each line. Those that only the profiler saw have no line."""
    counts = Counter(lines) + Counter({None: max(0, total - len(lines))})
    return tuple(
        frames.event([frame] if frame else [], "sync", count=round(times / calls, 3)) for frame, times in counts.items()
    )
