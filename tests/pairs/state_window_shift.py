"""Shifting the caller's history window is rewritten from cat to a slice assignment from a clone.
Inductor drops the clone and corrupts the caller's tensor, while the return value stays right. Needs inductor."""

import torch

EXPECT = "state"


def old(window):
    window.copy_(torch.cat([window[:1], window[:-1]]))
    return window[0] * 2


def new(window):
    window[1:] = window[:-1].clone()
    return window[0] * 2


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
