"""CUDA only; use mode="reduce-overhead". Scaling the input becomes an in-place operation.
A graph that mutates an ordinary input loses its CUDA graph."""

import torch

EXPECT = "cudagraphs"


def old(x):
    x = x * 0.5
    return (x @ x.T).softmax(-1)


def new(x):
    x.mul_(0.5)
    return (x @ x.T).softmax(-1)


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(4, 8, device=device),) for _ in range(5)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
