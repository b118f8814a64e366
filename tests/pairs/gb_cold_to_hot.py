"""The one tolist() moves from the model's entry into each of its six blocks: the same break, met six times a call."""

import torch
from torch import nn

EXPECT = "graph_break"
CASE = {"backend": "aot_eager"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, lengths):
        h = self.up(x).relu()
        sizes = lengths if isinstance(lengths, list) else lengths.tolist()
        return self.down(torch.cat([part.softmax(0) for part in h.split(sizes)]))


class Tower(nn.Module):
    def __init__(self, hoisted):
        super().__init__()
        self.blocks, self.hoisted = nn.ModuleList(Block() for _ in range(6)), hoisted

    def forward(self, x, lengths):
        if self.hoisted:
            lengths = lengths.tolist()
        for block in self.blocks:
            x = block(x, lengths)
        return x


def _make(hoisted, device):
    torch.manual_seed(0)
    return Tower(hoisted).to(device), [
        (torch.randn(6, 8, device=device, requires_grad=True), torch.tensor([2, 4])) for _ in range(2)
    ]


def before(device):
    return _make(True, device)


def after(device):
    return _make(False, device)
