"""A divisor is now counted in Python; the second compile is no longer dynamic, so each new length would compile."""

import torch

EXPECT = "recompile"
CASE = {"backend": "aot_eager"}


def _old(x):
    return x.cumsum(0) / x.shape[0]


def _new(x):
    return x.cumsum(0) / len(range(x.shape[0]))


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(length, 8, device=device),) for length in (5, 9)]


def before(device):
    return _old, _calls(device)


def after(device):
    return _new, _calls(device)
