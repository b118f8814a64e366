"""A cumulative sum is rewritten as a Python loop over time steps.
Dynamo unrolls it, so graph size and compile time grow with sequence length."""

import torch

EXPECT = "compile_time"


def old(x):
    return x.tanh().cumsum(0)


def new(x):
    total, rows = torch.zeros_like(x[0]), []
    for t in range(x.shape[0]):
        total = total + x[t].tanh()
        rows.append(total)
    return torch.stack(rows)


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(96, 8, device=device),) for _ in range(3)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
