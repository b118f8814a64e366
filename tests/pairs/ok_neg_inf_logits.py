"""Banned tokens get -inf instead of the lowest finite number; eager and compiled agree exactly."""

import torch

EXPECT = "none"
CASE = {"backend": "aot_eager"}


def _make(fill, device):
    torch.manual_seed(0)
    banned = torch.arange(32, device=device) % 5 == 0
    return (lambda logits: (logits / 0.8).masked_fill(banned, fill)), [(torch.randn(4, 32, device=device),)]


def before(device):
    return _make(torch.finfo(torch.float32).min, device)


def after(device):
    return _make(float("-inf"), device)
