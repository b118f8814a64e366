"""CUDA only; use mode="reduce-overhead". A buffer becomes a plain attribute, so .to() leaves it on the CPU.
Each call copies it to the device; the CUDA graph is partitioned around the copy, which also synchronises."""

import torch
from torch import nn

EXPECT = "cudagraphs"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("freq", torch.linspace(0.1, 1.0, 8))
        self.requires_grad_(False)

    def forward(self, x):
        return self.b(self.a(x) * self.freq.cos().to(x.device))


class After(Before):
    def __init__(self):
        super().__init__()
        del self.freq
        self.freq = torch.linspace(0.1, 1.0, 8)


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(5)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
