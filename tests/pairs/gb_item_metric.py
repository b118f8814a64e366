"""The loss module starts returning its metric as a Python float.
The trailing .item() is a graph break, although there is still only one graph."""

import torch
from torch import nn

EXPECT = "graph_break"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 2)

    def forward(self, x, target):
        loss = (self.head(x) - target).abs().mean()
        return loss, {"l1": loss.detach()}


class After(Before):
    def forward(self, x, target):
        loss = (self.head(x) - target).abs().mean()
        return loss, {"l1": loss.item()}


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device), torch.randn(4, 2, device=device)) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
