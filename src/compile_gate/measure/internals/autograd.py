"""Seeing what a backward starts from, whoever runs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from compile_gate.measure.internals import tensors
from compile_gate.measure.internals.patches import replace


@contextmanager
def noting_objectives() -> Iterator[list[tuple[float, float]]]:
    """For each backward: the number that it differentiates, and the norm of the terms that this number is a sum of."""
    objectives: list[tuple[float, float]] = []
    running: list[None] = []
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def noted(roots: Any, cotangents: Any, keep_graph: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        plain = all(type(each) is torch.Tensor and each.is_floating_point() for each in (*roots, *cotangents))
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        # Checkpointing runs a backward inside a backward.
        if plain and not running and not create_graph and not capturing:
            with tensors.unobserved():
                terms = [root.double() * cotangent for root, cotangent in zip(roots, cotangents, strict=True)]
                squares = sum(float(each.square().sum()) for each in terms)
                objectives.append((sum(float(each.sum()) for each in terms), squares**0.5))
        running.append(None)
        try:
            return run(roots, cotangents, keep_graph, create_graph, *args, **kwargs)
        finally:
            running.pop()

    with ExitStack() as undo:
        replace(undo, torch.autograd, "_engine_run_backward", torch.compiler.disable(noted))
        yield objectives
