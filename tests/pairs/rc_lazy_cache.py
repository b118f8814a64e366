"""A table that was built in __init__ is now built on first use.
The `is None` guard fails on the second call and the whole model compiles twice."""

import torch
from torch import nn

EXPECT = "recompile"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)
        self.register_buffer("table", torch.arange(8.0).cos(), persistent=False)

    def forward(self, x):
        return self.proj(x * self.table)


class After(Before):
    def __init__(self):
        super().__init__()
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8.0, device=x.device).cos()
        return self.proj(x * self.table)


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
