"""A step counter is simplified from a buffer to a Python int.
Each value is a new guard; after 8 compiles every further call runs eagerly."""

import torch
from torch import nn

EXPECT = "recompile_limit"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.step += 1
        return x.tanh() / self.step


class After(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 0

    def forward(self, x):
        self.step += 1
        return x.tanh() / self.step


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(12)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
