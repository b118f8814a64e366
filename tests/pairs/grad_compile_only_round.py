"""A quantiser gets a shortcut for compile that calls round() directly.
Outputs are identical, but the straight-through gradient becomes zero when compiled."""

import torch
from torch import nn

EXPECT = "gradients"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc, self.dec = nn.Linear(8, 8), nn.Linear(8, 8)

    def quantise(self, h):
        return h + (h.round() - h).detach()

    def forward(self, x):
        return self.dec(self.quantise(self.enc(x) * 4))


class After(Before):
    def quantise(self, h):
        if torch.compiler.is_compiling():
            return h.round()
        return h + (h.round() - h).detach()


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
