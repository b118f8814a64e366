"""The counts come from a pass that captures no CUDA graph, unless the workload captures one in every pass."""

from contextlib import ExitStack

import pytest
import torch

from compile_gate import Workload
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.probes import kernels
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import Driver


@pytest.mark.parametrize(("captures_by_pass", "kernels_per_call"), [([], 1), ([4, 1], 1), ([4, 2, *[3] * 20], 3)])
def test_the_pass_with_the_fewest_captures_is_counted(tmp_path, captures_by_pass, kernels_per_call):
    device = torch.device("cpu")
    left = iter(captures_by_pass)
    with ExitStack() as undo:
        observers = Observers(undo, device)

        def call(x):
            for _ in range(next(left, 0)):  # each capture launches its kernels once more
                observers.captures.captures += 1
                x.sin()
            return x.cos()

        driver = Driver(Workload(torch.cos, [(torch.ones(2),)]), call, device, tmp_path)
        assert kernels.read(Replay(driver, observers, [])).per_call == kernels_per_call
