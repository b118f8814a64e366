"""A dense layer becomes a low-rank one: more kernels, and a tenth of the work."""

import torch
from torch import nn

EXPECT = "none"


def _make(low_rank, device):
    torch.manual_seed(0)
    layers = [nn.Linear(1024, 48), nn.Linear(48, 1024)] if low_rank else [nn.Linear(1024, 1024)]
    return nn.Sequential(*layers).to(device), [(torch.randn(256, 1024, device=device),)]


def before(device):
    return _make(False, device)


def after(device):
    return _make(True, device)
