"""A bfloat16 expression is split over several lines.
Inductor keeps intermediates in float32, so on both sides it differs from eager by being MORE accurate."""

import torch

EXPECT = "none"


def old(x):
    return (x * x + 1).sqrt() - x.abs()


def new(x):
    radius = (x * x + 1).sqrt()
    return radius - x.abs()


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(16, 16, device=device, dtype=torch.bfloat16) * 4,) for _ in range(3)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
