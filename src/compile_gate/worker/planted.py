"""Helpers to declare a canary: a tiny case that the self-test builds twice, with and without a planted fault."""

from collections.abc import Callable
from typing import Any

import torch

from compile_gate.declare import Context, Factory

# Each canary's factory `(ctx, planted) -> Workload`, with its arguments for `@case`.
CANARIES: list[tuple[Callable[..., Any], dict[str, Any]]] = []


def canary(**case_arguments: Any) -> Callable[[Factory], Factory]:
    """Return a decorator that registers a factory as a canary, with these arguments for `@case`.

    A check refers to a canary by the name of its factory.
    """

    def register(factory: Factory) -> Factory:
        CANARIES.append((factory, case_arguments))
        return factory

    return register


def random_calls(ctx: Context, *rows: int) -> list[tuple[torch.Tensor]]:
    """Return one call for each number in `rows`, whose argument is a random tensor of that many rows by 128."""
    return [(torch.randn(count, 128, device=ctx.device),) for count in rows]
