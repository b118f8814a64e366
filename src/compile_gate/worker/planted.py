"""Declaring a canary: a tiny case that the self-test builds twice, with a planted fault and without."""

from collections.abc import Callable
from typing import Any

import torch

from compile_gate.declare import Context, Factory

# Each canary's factory `(ctx, planted) -> Workload`, with its arguments for `@case`.
CANARIES: list[tuple[Callable[..., Any], dict[str, Any]]] = []


def canary(**case_arguments: Any) -> Callable[[Factory], Factory]:
    """The table of checks refers to a canary by the name of its factory."""

    def register(factory: Factory) -> Factory:
        CANARIES.append((factory, case_arguments))
        return factory

    return register


def random_calls(ctx: Context, *rows: int) -> list[tuple[torch.Tensor]]:
    return [(torch.randn(count, 128, device=ctx.device),) for count in rows]
