"""A launch-bound training step. Two variables plant a slowdown, and neither changes the graph or the kernels' count."""

import os
from collections.abc import Callable

import torch
from torch import Tensor, nn

COPIES = 10
SLEEP_CYCLES, HELPER_CALLS = int(os.environ.get("SLEEP_CYCLES", 1)), int(os.environ.get("HELPER_CALLS", 0))


def validate(index: int) -> bool:
    return isinstance(index, int) and abs(index) < 2**31


def added_python(calls: int) -> None:
    for index in range(calls):
        validate(index)


def build(device: torch.device, compiled: bool) -> tuple[Callable[[Tensor], Tensor], Tensor, list[object]]:
    """The step, its input and its state."""
    layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, batch_first=True)
    model = nn.Sequential(layer, nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    forward = torch.compile(model) if compiled else model

    def step(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = forward(x).square().mean()
        loss.backward()
        optimizer.step()
        added_python(HELPER_CALLS)
        torch.cuda._sleep(SLEEP_CYCLES)
        return loss.detach()

    return step, torch.randn(4, 32, 128, device=device), [model, optimizer]
