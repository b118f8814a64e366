"""To avoid a graph break, the fix-up for fully masked rows is skipped while compiling.
Only the LAST call has such a row; there compiled gives NaN and eager gives zeros."""

import torch

EXPECT = "numerics"


def old(scores, keep):
    probs = scores.masked_fill(~keep, float("-inf")).softmax(-1)
    return torch.where(keep.any(-1, keepdim=True), probs, 0.0)


def new(scores, keep):
    probs = scores.masked_fill(~keep, float("-inf")).softmax(-1)
    if not torch.compiler.is_compiling() and not keep.any(-1).all():
        probs = probs.nan_to_num(0.0)
    return probs


def _calls(device):
    torch.manual_seed(0)
    masks = [torch.ones(4, 8, dtype=torch.bool, device=device) for _ in range(3)]
    masks[-1][2] = False
    return [(torch.randn(4, 8, device=device), mask) for mask in masks]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
