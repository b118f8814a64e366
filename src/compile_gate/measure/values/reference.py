"""The precision of the reference. It depends on the workload alone, and never on what else is on the device."""

from contextlib import AbstractContextManager

import torch

from compile_gate.measure.internals import precision
from compile_gate.measure.workload.driver import Driver

# With more weights than this, a model in half precision is arbitrated in float32, which has 13 bits more than it.
_LARGE_ELEMENTS = 2**26


def _is_large(driver: Driver) -> bool:
    return sum(weight.numel() for weight in driver.holdings.weights().values()) > _LARGE_ELEMENTS


def dtype_for(driver: Driver, half_precision: bool) -> torch.dtype:
    return torch.float32 if half_precision and _is_large(driver) else torch.float64


def widened(driver: Driver, dtype: torch.dtype) -> AbstractContextManager[None]:
    """A large model's parameters stay as they are unless they need gradients, and each is widened while it is used."""
    as_used = _is_large(driver) and not driver.workload.grad
    held = driver.holdings.all_tensors()
    return precision.widened(dtype, [each for each in held if not (as_used and isinstance(each, torch.nn.Parameter))])
