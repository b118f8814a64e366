"""The precision of the reference. It depends on the workload alone, and never on what else is on the device."""

from contextlib import AbstractContextManager

import torch

from compile_gate.torch_compat import parallelism, precision
from compile_gate.worker import ranks
from compile_gate.worker.workload import chunks
from compile_gate.worker.workload.driver import Driver

# With more weights than this, a model in half precision is arbitrated in float32, which has 13 bits more than it.
_LARGE_ELEMENTS = 2**26
_IN_PLACE_BYTES = 8 * 2**30


def weight_elements(driver: Driver) -> int:
    return sum(weight.numel() for weight in driver.holdings.weights().values())


def dtype_for(elements: int, half_precision: bool) -> torch.dtype:
    return torch.float32 if half_precision and elements > _LARGE_ELEMENTS else torch.float64


def widened(driver: Driver, dtype: torch.dtype, *, own_build: bool) -> AbstractContextManager[None]:
    """A large model's matrices stay as they are, and each is widened only while it is used.

    Some code refuses a narrow weight before any operator sees it. So small parameters such as biases are always
    widened in place, and a build of its own widens all that it can afford to. So does one that needs gradients.
    """
    weights = weight_elements(driver)
    affordable = own_build and weights * dtype.itemsize <= _IN_PLACE_BYTES
    as_used = weights > _LARGE_ELEMENTS and not affordable and not driver.workload.grad

    def stays(tensor: torch.Tensor) -> bool:
        return as_used and isinstance(tensor, torch.nn.Parameter) and tensor.dim() > 1 and tensor.numel() > chunks.SMALL

    if own_build and ranks.in_a_group():
        parallelism.widen(driver.holdings.modules(), dtype)
    return precision.widened(dtype, [tensor for tensor in driver.holdings.all_tensors() if not stays(tensor)])
