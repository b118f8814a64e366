"""The activation memory budget is lowered; the compiled backward draws a new dropout mask, so gradients are wrong."""

import torch
from torch import nn

EXPECT = "gradients"


def _make(budget, device):
    torch._functorch.config.activation_memory_budget = budget
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5)).to(device)
    return model, [(torch.randn(8, 16, device=device, requires_grad=True),)]


def before(device):
    return _make(1.0, device)


def after(device):
    return _make(0.0, device)
