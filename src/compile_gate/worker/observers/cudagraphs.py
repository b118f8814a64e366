"""Skipped and partitioned CUDA graphs, with the reasons that torch gives."""

import linecache
import re
from collections.abc import Sequence

from compile_gate.schema.measurement import CudaGraphs, Event
from compile_gate.torch_compat import frames
from compile_gate.torch_compat.inductor import GraphNote

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in .*\n\s*(.*)')


def _stack(text: str) -> list[frames.Frame]:
    """Return the stack that a message prints, with each line number updated to where that code is now.

    A cached graph remembers the line numbers from when it was compiled.
    """
    stack = []
    for file, line, code in _FRAME.findall(text):
        same = [number for number, now in enumerate(linecache.getlines(file), 1) if now.strip() == code.strip()]
        if same:
            stack.append((file, min(same, key=lambda number: abs(number - int(line)))))
    return stack


def _reason(text: str) -> str:
    """Return the reason in a message, without counts and node names, which change with harmless edits."""
    reason = re.split(r"\. Found from|\n", text)[0]
    reason = re.sub(r"skipping cudagraphs? (?:due to )?", "", reason)
    return re.sub(r"\s*\(.*?\)", "", reason).strip(" .")[:120]


def summarize(notes: Sequence[GraphNote], replays_per_call: float) -> CudaGraphs:
    """Return the replays per call, and one event for each distinct skip or partition."""
    sites: dict[object, Event] = {}
    for note in notes:
        event = frames.event(_stack(note.text), note.kind, operation=_reason(note.text))
        sites.setdefault((event.kind, event.operation, event.file, event.line), event)
    return CudaGraphs(replays_per_call=replays_per_call, events=tuple(sites.values()))
