"""The head is wrapped in autocast(enabled=False), so the graph bypasses the AOTAutograd cache."""

import torch
from torch import nn

EXPECT = "cache_bypass"


class Net(nn.Module):
    def __init__(self, guarded):
        super().__init__()
        self.body = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(8, 8), nn.Tanh())))
        self.head, self.guarded = nn.Linear(8, 2), guarded

    def forward(self, x):
        h = self.body(x)
        if not self.guarded:
            return self.head(h)
        with torch.autocast(x.device.type, enabled=False):
            return self.head(h)


def _make(guarded, device):
    torch.manual_seed(0)
    return Net(guarded).to(device), [(torch.randn(4, 8, device=device),)]


def before(device):
    return _make(False, device)


def after(device):
    return _make(True, device)
