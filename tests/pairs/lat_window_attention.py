"""Block-local attention is rewritten as full attention with a block mask.
Results, graphs and breaks are the same, but it does 16 times the arithmetic."""

import torch
import torch.nn.functional as F

EXPECT = "latency"
LENGTH, BLOCK = 1024, 64


def old(x):
    blocks = x.view(1, LENGTH // BLOCK, BLOCK, 32)
    return F.scaled_dot_product_attention(blocks, blocks, blocks).reshape(x.shape)


def new(x):
    group = torch.arange(LENGTH, device=x.device) // BLOCK
    return F.scaled_dot_product_attention(x, x, x, attn_mask=group[:, None] == group)


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(1, 1, LENGTH, 32, device=device),) for _ in range(3)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
