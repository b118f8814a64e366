"""A running mean loses its detach(); every call's autograd graph, with its activations, is kept for ever."""

import torch
from torch import nn

EXPECT = "memory"
CASE = {"backend": "aot_eager"}


class Monitor(nn.Module):
    def __init__(self, detached):
        super().__init__()
        self.proj, self.detached = nn.Linear(64, 64), detached
        self.level = torch.zeros((), requires_grad=not detached)

    def forward(self, x):
        y = self.proj(x).tanh()
        now = y.square().mean()
        self.level = 0.9 * self.level + 0.1 * (now.detach() if self.detached else now)
        return y.detach()


def _make(detached, device):
    torch.manual_seed(0)
    return Monitor(detached).to(device), [(torch.randn(1024, 64, device=device),) for _ in range(2)]


def before(device):
    return _make(True, device)


def after(device):
    return _make(False, device)
