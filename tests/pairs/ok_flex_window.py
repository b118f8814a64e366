"""A sliding window moves from a dense mask to flex_attention, which skips the masked blocks."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from compile_gate import Workload

EXPECT = "none"


def _near(b, h, i, j):
    return (i >= j) & (i - j < 32)


def workload(ctx, side):
    calls = [tuple(torch.randn(1, 2, 512, 16, device=ctx.device) for _ in range(3))]
    if side == "before":
        at = torch.arange(512, device=ctx.device)
        mask = _near(0, 0, at[:, None], at[None])
        return Workload(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask), calls)
    blocks = create_block_mask(_near, None, None, 512, 512, device=ctx.device)
    return Workload(lambda q, k, v: flex_attention(q, k, v, block_mask=blocks), calls)
