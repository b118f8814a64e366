"""Looking at the stack keeps nothing of the user's alive."""

import gc
import weakref

import torch

from compile_gate.torch_compat import frames


def test_a_function_whose_stack_was_read_frees_its_tensors_when_it_returns():
    def step():
        output = torch.ones(2)
        assert frames.live()
        return weakref.ref(output)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
