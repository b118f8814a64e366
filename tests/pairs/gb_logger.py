"""A debug log line is added between two layers.
It prints nothing at the default level, yet it breaks the graph."""

import logging

import torch
from torch import nn

EXPECT = "graph_break"
log = logging.getLogger("corpus.gb_logger")


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.b(self.a(x).relu())


class After(Before):
    def forward(self, x):
        h = self.a(x).relu()
        log.debug("first layer done")
        return self.b(h)


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
