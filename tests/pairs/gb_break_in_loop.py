"""A NaN check is added inside the layer loop.
A break in a loop makes Dynamo give up the whole frame: the graph count goes DOWN, to zero."""

import torch
from torch import nn

EXPECT = "graph_break"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


class After(Before):
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
            if x.isnan().any():
                raise FloatingPointError("activations are NaN")
        return x


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
