"""CUDA only; use mode="reduce-overhead". The previous prediction is kept by reference instead of copied to a buffer.
It lives in the CUDA graph's pool, so the next call raises an overwritten-output error."""

import torch
from torch import nn

EXPECT = "cudagraphs"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 8).requires_grad_(False)
        self.register_buffer("last", torch.zeros(4, 8))

    def forward(self, x):
        pred = self.net(x).tanh()
        out = 1.5 * pred - 0.5 * self.last
        self.last.copy_(pred)
        return out


class After(Before):
    def forward(self, x):
        pred = self.net(x).tanh()
        out = 1.5 * pred - 0.5 * self.last
        self.last = pred
        return out


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(5)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
