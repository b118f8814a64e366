"""The same work under pytest-benchmark."""

import os
from typing import Any

import pytest
import torch
from work import COPIES, KINDS, build


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("copy", range(COPIES))
@torch.no_grad()
def test_model(benchmark: Any, copy: int, kind: str) -> None:
    device = torch.device(os.environ["DEVICE"])
    fn, x = build(kind, device, compiled=True)

    def call() -> None:
        fn(x)
        if device.type == "cuda":
            torch.cuda.synchronize()

    for _ in range(20):
        call()
    benchmark(call)
