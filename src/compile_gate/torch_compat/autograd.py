"""Hooks that find where a backward is called and what it differentiates, on whichever thread it runs."""

import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from compile_gate.torch_compat import hooks, tensors
from compile_gate.torch_compat.patches import replace


def runs_a_backward(frame: FrameType) -> bool:
    """Whether this frame is the call into autograd's engine."""
    return frame.f_code.co_name == "_engine_run_backward"


def waiting_stack() -> list[tuple[FrameType, int]]:
    """Return the main thread's frames, from the backward that it is waiting for outward.

    The list is empty if this is the main thread, or if the main thread is not in a backward.
    """
    main = threading.main_thread().ident
    if main is None or main == threading.get_ident():
        return []
    stack = traceback.walk_stack(sys._current_frames()[main])
    return list(itertools.dropwhile(lambda step: not runs_a_backward(step[0]), stack))


@contextmanager
def noting_objectives() -> Iterator[list[tuple[float, float]]]:
    """Yield a list that gets one pair for each backward: the scalar that it differentiates, and a norm.

    The scalar is the sum of the outputs times their cotangents, and the norm is that of the terms of this sum.
    """
    objectives: list[tuple[float, float]] = []
    with ExitStack() as undo:
        hooks.install("backward", undo, lambda changes: _collect_objectives(changes, objectives))
        yield objectives


def _objective(roots: Any, cotangents: Any) -> tuple[float, float]:
    with tensors.unobserved():
        terms = [root.double() * cotangent for root, cotangent in zip(roots, cotangents, strict=True)]
        total = sum(float(term.sum()) for term in terms)
        squares = sum(float(term.square().sum()) for term in terms)
    return total, squares**0.5


def _collect_objectives(undo: ExitStack, objectives: list[tuple[float, float]]) -> None:
    running: list[None] = []  # an entry for each backward that is running; checkpointing runs one inside another
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def noted(roots: Any, cotangents: Any, keep_graph: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        plain = all(type(tensor) is torch.Tensor and tensor.is_floating_point() for tensor in (*roots, *cotangents))
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if plain and not running and not create_graph and not capturing:
            objectives.append(_objective(roots, cotangents))
        running.append(None)
        try:
            return run(roots, cotangents, keep_graph, create_graph, *args, **kwargs)
        finally:
            running.pop()

    replace(undo, torch.autograd, "_engine_run_backward", torch.compiler.disable(noted))
