"""A position encoder picks its long-context table with `if positions.max() > n`.
The branch depends on data and sits in a submodule, so one line splits the model into several graphs."""

import torch
from torch import nn

EXPECT = "graph_break"


class SelectTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("near", torch.linspace(0.1, 1.0, 8))
        self.register_buffer("far", torch.linspace(0.01, 0.1, 8))

    def forward(self, pos):
        freq = torch.where(pos.max() > 16, self.far, self.near)
        return (pos[:, None] * freq).cos()


class BranchTable(SelectTable):
    def forward(self, pos):
        if pos.max() > 16:
            freq = self.far
        else:
            freq = self.near
        return (pos[:, None] * freq).cos()


class Net(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.inp, self.out = table, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, pos):
        h = self.inp(x)
        return self.out(h * self.table(pos))


def _make(table, device):
    torch.manual_seed(0)
    calls = [(torch.randn(4, 8, device=device), torch.arange(s, s + 4, device=device)) for s in (0, 4, 8)]
    return Net(table).to(device), calls


def before(device):
    return _make(SelectTable(), device)


def after(device):
    return _make(BranchTable(), device)
