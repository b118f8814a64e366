"""Runs a workload's own `verify` function on the outputs of a pass."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from compile_gate.schema.values import VerifyFailure
from compile_gate.torch_compat import frames
from compile_gate.worker.workload import trees


def _require_all_true(verdict: object) -> None:
    """Raise `AssertionError` if what `verify` returned holds a False or a zero.

    None and strings are ignored, so a function that only asserts passes.
    """
    if isinstance(verdict, Iterator):
        verdict = list(verdict)
    for path, leaf in trees.leaves(verdict):
        if isinstance(leaf, (torch.Tensor, np.ndarray, *trees.NUMBERS)):
            false = torch.as_tensor(leaf == 0)
            if false.any():
                message = "it returned False"
                if false.numel() > 1:
                    message += f" in {int(false.sum()):,} of {false.numel():,} elements"
                if path:
                    message += f" at {path}"
                raise AssertionError(message)


def refute(
    verify: Callable[[list[Any]], object], outputs: list[Any], build: str, pass_index: int
) -> VerifyFailure | None:
    """Run `verify` eagerly on the outputs, and return its failure, or None if it passes."""
    try:
        with torch.compiler.set_stance("force_eager"):
            _require_all_true(verify(outputs))
    except Exception as error:
        place = frames.of_exception(error)
        text = frames.headline(f"{type(error).__name__}: {str(error) or place.code}")
        return VerifyFailure(build=build, pass_index=pass_index, error=text, location=place.location)
    return None
