"""The precision of the reference. It depends on the workload alone, and never on what else is on the device."""

from contextlib import AbstractContextManager

import torch

from compile_gate.measure.internals import precision
from compile_gate.measure.workload import chunks
from compile_gate.measure.workload.driver import Driver

# With more weights than this, a model in half precision is arbitrated in float32, which has 13 bits more than it.
_LARGE_ELEMENTS = 2**26
_IN_PLACE_BYTES = 8 * 2**30


def _is_large(driver: Driver) -> bool:
    return sum(weight.numel() for weight in driver.holdings.weights().values()) > _LARGE_ELEMENTS


def dtype_for(driver: Driver, half_precision: bool) -> torch.dtype:
    return torch.float32 if half_precision and _is_large(driver) else torch.float64


def widened(driver: Driver, dtype: torch.dtype, *, own_build: bool) -> AbstractContextManager[None]:
    """A large model's matrices stay as they are, and each is widened only while it is used.

    Some code refuses a narrow weight before any operator sees it. So small parameters such as biases are always
    widened in place, and a build of its own widens all that it can afford to. So does one that needs gradients.
    """
    weights = sum(weight.numel() for weight in driver.holdings.weights().values())
    affordable = own_build and weights * dtype.itemsize <= _IN_PLACE_BYTES
    as_used = _is_large(driver) and not affordable and not driver.workload.grad

    def stays(tensor: torch.Tensor) -> bool:
        return as_used and isinstance(tensor, torch.nn.Parameter) and tensor.dim() > 1 and tensor.numel() > chunks.SMALL

    return precision.widened(dtype, [tensor for tensor in driver.holdings.all_tensors() if not stays(tensor)])
