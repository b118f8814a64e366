"""The work that every contender times: a launch-bound and a compute-bound model, with a slowdown on a switch.

Neither slowdown changes the graph, the kernels or the FLOPs.
"""

import time
from collections.abc import Callable

import torch
from planted import SLEEP_CYCLES, SLOWDOWN
from torch import Tensor, nn

KINDS = ("launch", "compute")
COPIES = 10


def build(kind: str, device: torch.device, compiled: bool) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    cuda = device.type == "cuda"
    if kind == "launch":
        width, rows = 64, 16
        model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())))
    else:
        width, rows = (2048, 5120) if cuda else (512, 192)  # about 1 ms
        model = nn.Sequential(nn.Linear(width, width), nn.GELU())
    inner = torch.compile(model.to(device)) if compiled else model.to(device)

    def slowed_on_the_host(x: Tensor) -> Tensor:
        began = time.perf_counter()
        y = inner(x)
        until = began + (time.perf_counter() - began) * (1 + SLOWDOWN)
        while time.perf_counter() < until:
            pass
        return y

    def slowed_on_the_device(x: Tensor) -> Tensor:
        y = inner(x)
        torch.cuda._sleep(SLEEP_CYCLES)
        return y

    return slowed_on_the_device if cuda and kind == "compute" else slowed_on_the_host, torch.randn(
        rows, width, device=device
    )
