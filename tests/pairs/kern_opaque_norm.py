"""An RMS norm is wrapped in a custom op that Inductor cannot see into.
There is still one graph and no break, but one fused kernel becomes several. Needs inductor."""

import torch

EXPECT = "kernels"


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


opaque_rms = torch.library.custom_op("corpus_kern::rms", _rms, mutates_args=())
opaque_rms.register_fake(lambda x: torch.empty_like(x))


def old(x):
    return _rms(x * 2 + 1).relu()


def new(x):
    return opaque_rms(x * 2 + 1).relu()


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
