"""The wrapper of a Triton kernel that indexes flat memory loses its `.contiguous()`.

Its input is a transposed view, so the values come out permuted, in eager too.
After pytorch/executorch#22192 and pytorch/pytorch#132102.
"""

import torch
import triton
import triton.language as tl
from torch import nn

from compile_gate import Workload

EXPECT = "outputs"


@triton.jit
def _squared_relu(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    value = tl.load(source + at, mask=inside, other=0.0)
    tl.store(target + at, tl.where(value > 0, value * value, 0.0), mask=inside)


class Heads(nn.Module):
    def __init__(self, copy_first):
        super().__init__()
        self.proj, self.copy_first = nn.Linear(64, 64), copy_first

    def forward(self, x):
        heads = self.proj(x).view(2, 32, 4, 16).transpose(1, 2)
        if self.copy_first:
            heads = heads.contiguous()
        out = torch.empty(heads.shape, dtype=heads.dtype, device=heads.device)
        count = heads.numel()
        _squared_relu[((count + 255) // 256,)](heads, out, count, BLOCK=256)
        return out + 1


def workload(ctx, side):
    torch.manual_seed(0)
    model = Heads(side == "before").to(ctx.device).eval().requires_grad_(False)
    return Workload(model, [(torch.randn(2, 32, 64, device=ctx.device),) for _ in range(3)])
