"""Variables are renamed and lines moved around a graph break that was already there.
Its line number, source text and resume-function name all change; the break does not."""

import torch

EXPECT = "none"


def _old():
    def step(x):
        h = x.sin()
        g = x.cos()
        if h.sum() > 100:
            h = h / 2
        return h * g

    return step


def _new():
    def step(features):
        gate = features.cos()

        hidden = features.sin()
        if hidden.sum() > 100:
            hidden = hidden / 2
        return hidden * gate

    return step


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _old(), _calls(device)


def after(device):
    return _new(), _calls(device)
