"""A sum over a moving window of rows becomes a Python loop from `start` to `end`, so every window compiles anew."""

import torch

EXPECT = "recompile"
CASE = {"backend": "aot_eager"}


def _sliced(rows, start, end):
    return rows[start:end].square().sum(0)


def _looped(rows, start, end):
    total = rows[start].square()
    for i in range(start + 1, end):
        total = total + rows[i].square()
    return total


def _calls(device):
    torch.manual_seed(0)
    rows = torch.randn(16, 8, device=device)
    return [(rows, start, 10) for start in (2, 3, 4, 5)]


def before(device):
    return _sliced, _calls(device)


def after(device):
    return _looped, _calls(device)
