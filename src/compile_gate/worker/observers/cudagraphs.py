"""Skipped and partitioned CUDA graphs, with the reasons that torch gives."""

import linecache
from collections.abc import Sequence

from compile_gate.schema.measurement import CudaGraphs, Event
from compile_gate.torch_compat import frames, logs
from compile_gate.torch_compat.inductor import GraphNote


def _stack(text: str) -> list[frames.Frame]:
    """Return the stack that a message prints, with each line number updated to where that code is now.

    A cached graph remembers the line numbers from when it was compiled.
    """
    stack = []
    for file, line, code in logs.frames_with_code(text):
        source = linecache.getlines(file)
        candidates = [number for number, now in enumerate(source, 1) if now.strip() == code]
        if candidates:
            nearest = min(candidates, key=lambda number: abs(number - line))
            stack.append((file, nearest))
    return stack


def summarize(notes: Sequence[GraphNote], replays_per_call: float, recorded: int | None = None) -> CudaGraphs:
    """Return the replays per call, and one event for each distinct skip or partition."""
    sites: dict[object, Event] = {}
    for note in notes:
        event = frames.event(_stack(note.text), note.kind, operation=logs.cudagraph_reason(note.text))
        sites.setdefault((event.kind, event.operation, event.file, event.line), event)
    return CudaGraphs(replays_per_call=replays_per_call, events=tuple(sites.values()), recorded=recorded)
