"""The same step under pytest-benchmark."""

from typing import Any

import pytest
import torch
from training import COPIES, build


@pytest.mark.parametrize("copy", range(COPIES))
def test_step(benchmark: Any, copy: int) -> None:
    step, x, _ = build(torch.device("cuda"), compiled=True)

    def call() -> None:
        step(x)
        torch.cuda.synchronize()

    for _ in range(20):
        call()
    benchmark(call)
