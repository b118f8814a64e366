"""The gate finds the tensors in whatever a call returns."""

import pytest
import torch

from compile_gate.worker.workload import trees


@pytest.mark.parametrize("slots", ["value", ("value",), ("unset", "value")])
def test_a_tensor_in_a_slot_is_found(slots):
    output = type("Output", (), {"__slots__": slots})()
    output.value = torch.ones(2)
    assert [path for path, _ in trees.tensors(output, "output")] == ["output.value"]
