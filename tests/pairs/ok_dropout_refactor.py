"""A dropout module is replaced by the functional form, in training mode.
Inductor draws other random numbers than eager on both sides, so a plain comparison raises a false alarm."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = "none"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.drop = nn.Linear(8, 8), nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(self.net(x)) + torch.rand_like(x)


class After(Before):
    def forward(self, x):
        return F.dropout(self.net(x), 0.5, self.training) + torch.rand_like(x)


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
