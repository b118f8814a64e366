"""The block mask was built once; now each of four layers builds its own in every call.

The values stay the same, and the kernels of the mask are new. After facebookresearch/fairseq2#1210 (reversed) and
meta-pytorch/attention-gym#109.
"""

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from compile_gate import Workload

EXPECT = "kernels"
LENGTH = 1024


def _recent(batch, head, query, key):
    return (query >= key) & (query - key < 256)


class Stack(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 3 * 256) for _ in range(4))
        self.mask = mask

    def forward(self, x):
        for layer in self.layers:
            q, k, v = layer(x).view(2, LENGTH, 3, 4, 64).permute(2, 0, 3, 1, 4).unbind(0)
            mask = self.mask
            if mask is None:
                mask = create_block_mask(_recent, None, None, LENGTH, LENGTH, device=x.device)
            x = x + flex_attention(q, k, v, block_mask=mask).transpose(1, 2).reshape(2, LENGTH, 256)
        return x


def workload(ctx, side):
    torch.manual_seed(0)
    mask = create_block_mask(_recent, None, None, LENGTH, LENGTH, device=ctx.device) if side == "before" else None
    model = Stack(mask).to(ctx.device, torch.bfloat16).eval().requires_grad_(False)
    return Workload(model, [(torch.randn(2, LENGTH, 256, device=ctx.device, dtype=torch.bfloat16),)])
