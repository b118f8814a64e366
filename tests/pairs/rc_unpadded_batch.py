"""The loader stops padding batches to a fixed size.
The second size compiles a dynamic graph, and a batch of one compiles a third time."""

import torch
from torch import nn

EXPECT = "recompile"


def _make(sizes, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)).to(device)
    return model, [(torch.randn(n, 8, device=device),) for n in sizes]


def before(device):
    return _make([6, 6, 6, 6], device)


def after(device):
    return _make([6, 5, 3, 1], device)
