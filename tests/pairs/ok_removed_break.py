"""A branch on data is replaced by torch.where.
The break disappears; the single graph has more operations than the two old ones together."""

import torch

EXPECT = "none"


def old(x):
    h = x.sin()
    if h.sum() > 100:
        h = h / 2
    return h.cos()


def new(x):
    h = x.sin()
    return torch.where(h.sum() > 100, h / 2, h).cos()


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
