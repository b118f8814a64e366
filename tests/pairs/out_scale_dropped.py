"""Attention loses its scale. Eager and compiled change alike, so only the baseline can tell."""

import torch

EXPECT = "outputs"
CASE = {"backend": "aot_eager"}


def _make(scale, device):
    torch.manual_seed(0)
    calls = [tuple(torch.randn(2, 16, 32, device=device) for _ in range(3))]
    return (lambda q, k, v: (q @ k.mT * scale).softmax(-1) @ v), calls


def before(device):
    return _make(32**-0.5, device)


def after(device):
    return _make(1.0, device)
