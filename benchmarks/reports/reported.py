"""Silent wrong results that users reported to pytorch/pytorch, each written anew around the operators that it names.

A function returns the callable, a call on which the compiled code is right, and the further steps that show the fault.
The choice of the right call is model-labelled. `hidden_faults.py` confirms both in plain torch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._inductor.config
from torch import nn
from torch.nn import functional as F

from compile_gate import Do


@dataclass
class Report:
    function: Callable[..., Any]
    declared: tuple[Any, ...]
    revealing: list[tuple[Any, ...] | Do]
    settings: dict[str, Any] = field(default_factory=dict)  # for `torch.compile`


def clamp_limit_194976() -> Report:
    """A float that bounds a clamp, and is negated for another, stays at its second value."""
    x = 4 * torch.randn(6, 16)
    return Report(lambda x, bound: x.sin() * x.clamp(-bound, bound) * bound, (x, 3.0), [(x, 2.0), (x, 1.0)])


def norm_epsilon_197889() -> Report:
    """A float that both scales the input and sets a norm's epsilon stays at its second value in the norm."""
    x = torch.randn(6, 16)
    return Report(lambda x, gain: F.rms_norm(gain * x, (16,), eps=gain / 4), (x, 0.8), [(x, 0.4), (x, 0.1)])


def tiled_tail_196681() -> Report:
    """A tiled reduction stores a whole vector for its last block, if the size is no multiple of the vector's width."""

    def product(image: torch.Tensor) -> torch.Tensor:
        active, missing = F.gelu(image), image.shape[2] - image.shape[1]
        columns = F.pad(active.permute(3, 2, 1, 0), (0, 0, 0, missing), value=0.25)
        return F.pad(active, (0, 0, 0, 0, 0, missing), value=0.25) @ columns

    def image(side: int) -> torch.Tensor:
        return torch.randn(1, 8, side, side).to(memory_format=torch.channels_last)

    return Report(product, (image(32),), [(image(34),), (image(66),)], {"dynamic": False})


def negative_modulus_190765() -> Report:
    """Reversing a repeated, flattened tensor reads before its buffer once the shapes are dynamic."""
    calls = [(torch.randn(rows, columns),) for rows, columns in ((3, 5), (6, 5), (4, 4))]
    return Report(lambda x: x.cos().flatten().repeat_interleave(2).flip(0), calls[0], calls[1:])


def interpolated_length_147261() -> Report:
    """With dynamic shapes, a fractional scale factor gives an output that is one too short for some lengths."""
    calls = [(torch.randn(1, 2, 300 * frames),) for frames in (4, 396)]
    return Report(
        lambda x: F.interpolate(x, scale_factor=1 / 300, mode="linear"), calls[0], calls[1:], {"dynamic": True}
    )


def narrow_integer_extrema_191543() -> Report:
    """A vectorized minimum of 8-bit integers takes lanes into account that hold no element."""
    calls = [(torch.randint(5, 120, (3, length), dtype=torch.int8),) for length in (4, 40, 129)]
    return Report(lambda x: (x.amin(1), (x.float() * 2).sum(1)), calls[0], calls[1:])


def storage_offset_184232() -> Report:
    """An explicit offset of `as_strided` is counted from the input's first element, and not from its storage's."""
    signal = torch.randn(24)
    return Report(lambda x: x.as_strided((4, 3), (2, 1), 2).tanh(), (torch.randn(16),), [(signal[4:20],)])


def channels_last_strides_174963() -> Report:
    """`as_strided` of a rolled tensor reads another layout than eager's if the input is channels last."""
    x = torch.randn(2, 6, 2, 6)
    last = x.to(memory_format=torch.channels_last)
    return Report(lambda x: x.roll(-1, 0).as_strided((6, 12), (5, 1), 0), (x,), [(last,)])


def pooled_argmax_193492() -> Report:
    """`argmax` after adaptive pooling gives an index into memory if the input is a transposed view."""
    x = torch.randn(5, 6, 3)
    swapped = x.transpose(0, 1).contiguous().transpose(0, 1)
    return Report(lambda x: F.adaptive_avg_pool1d(x, 2).argmax(), (x,), [(swapped,)])


def transposed_argmin_197739() -> Report:
    """`argmin` of a pointwise result gives an index into memory if that result is transposed."""
    x = torch.randn(5, 7)
    return Report(lambda x: (2 * x).argmin(), (x,), [(x.T.contiguous().T,)])


def empty_mean_197108() -> Report:
    """`var_mean` of an empty tensor gives a mean of zero, where eager gives NaN."""
    return Report(lambda x: torch.var_mean(x)[1], (torch.randn(12),), [(torch.randn(0),)])


def folded_batch_norm_108863() -> Report:
    """A batch norm that was folded into its convolution keeps the weights from when it was compiled."""
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).eval()
    call = (torch.randn(2, 2, 6, 6),)
    torch._inductor.config.freezing = True  # it was folded by default then, and is now only under this setting
    return Report(model, call, [Do(model[0].reset_parameters), call])


def pooled_batches_179931() -> Report:
    """A sum over pooled and flattened features reads every batch but the first with a padded stride."""
    calls = [(torch.randn(batch, 2049, 8, 8),) for batch in (1, 3)]
    return Report(lambda x: F.adaptive_avg_pool2d(x, 7).flatten(1).sum(1), calls[0], calls[1:])


def integer_list_135432() -> Report:
    """`torch.Tensor` of a list of integers holds other numbers once those integers are dynamic."""
    x = torch.randn(2)
    return Report(lambda x, sizes: x * torch.Tensor(sizes), (x, [5, 6]), [(x, [7, 9])])


def default_argument_178365() -> Report:
    """Two functions that differ only in a default argument share one graph."""
    x = torch.randn(6)
    first, second = [lambda x, shift=shift: x + shift for shift in (1, 2)]
    return Report(lambda x, function: function(x).sin(), (x, first), [(x, second)])


REPORTS = {name: value for name, value in list(globals().items()) if name.rpartition("_")[2].isdigit()}
