"""Chooses and applies the precision of the reference, the eager build that tells rounding from faults.

The precision depends on the workload alone, and never on what else is on the device.
"""

from contextlib import AbstractContextManager

import torch

from compile_gate.torch_compat import parallelism, precision
from compile_gate.worker import ranks
from compile_gate.worker.workload import chunks
from compile_gate.worker.workload.driver import Driver

# A half-precision model with more weight elements than this gets a float32 reference, which has 13 more bits.
_LARGE_ELEMENTS = 2**26
_IN_PLACE_BYTES = 8 * 2**30


def weight_elements(driver: Driver) -> int:
    return sum(weight.numel() for weight in driver.workload_tensors.weights().values())


def dtype_for(elements: int, half_precision: bool) -> torch.dtype:
    """Return the reference's dtype for a model with this many weight elements."""
    if half_precision and elements > _LARGE_ELEMENTS:
        return torch.float32
    return torch.float64


def widened(driver: Driver, dtype: torch.dtype, *, own_build: bool) -> AbstractContextManager[None]:
    """Return a context in which the workload computes in `dtype`.

    A large model's matrices keep their dtype, and each is upcast only while it is used. But some code rejects a
    low-precision weight before any operator sees it. So small parameters such as biases are always upcast in place. All
    tensors are upcast in place if the workload needs gradients, or if the reference has a build of its own
    (`own_build`) and they fit in `_IN_PLACE_BYTES`.
    """
    weights = weight_elements(driver)
    affordable = own_build and weights * dtype.itemsize <= _IN_PLACE_BYTES
    widen_on_use = weights > _LARGE_ELEMENTS and not affordable and not driver.workload.grad

    def stays(tensor: torch.Tensor) -> bool:
        return (
            widen_on_use
            and isinstance(tensor, torch.nn.Parameter)
            and tensor.dim() > 1
            and tensor.numel() > chunks.SMALL
        )

    if own_build and ranks.in_a_group():
        parallelism.widen(driver.workload_tensors.modules(), dtype)
    return precision.widened(dtype, [tensor for tensor in driver.workload_tensors.all_tensors() if not stays(tensor)])
