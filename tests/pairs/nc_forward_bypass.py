"""The sampling loop calls self.forward(x) instead of self(x), which bypasses module.compile().
Nothing compiles and nothing warns. Drive it with fn.compile(), then getattr(fn, METHOD)(*args)."""

import torch
from torch import nn

EXPECT = "not_compiled"
METHOD = "sample_actions"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 8)

    def forward(self, x):
        return self.net(x).tanh()

    @torch.no_grad()
    def sample_actions(self, x):
        for _ in range(3):
            x = x - 0.1 * self(x)
        return x


class After(Before):
    @torch.no_grad()
    def sample_actions(self, x):
        for _ in range(3):
            x = x - 0.1 * self.forward(x)
        return x


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
