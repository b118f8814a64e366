"""A bfloat16 denoiser now scales its guidance by 1000 in the model, not in the pipeline. Eager rounds the product to
bfloat16 (3500 becomes 3504), which is what the weights were trained on; Inductor skips that rounding, so the sinusoidal
embedding is a different one. The compiled output is far from eager's, yet nearer to float64."""

import torch
from torch import nn

from compile_gate import Workload

EXPECT = "numerics"


class Conditioned(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.embed, self.body = scale, nn.Linear(64, 32), nn.Linear(32, 32)

    def forward(self, x, guidance):
        guidance = guidance.to(x.dtype) * self.scale
        angles = guidance.float()[:, None] * torch.exp(torch.arange(32) * (-9.21 / 32))
        shift = self.embed(torch.cat([angles.cos(), angles.sin()], -1).to(x.dtype))
        return self.body(x * (1 + shift[:, None]) + shift[:, None])


def workload(ctx, side):
    torch.manual_seed(0)
    guidance = torch.tensor([3.5, 3.5], dtype=torch.bfloat16)
    model = Conditioned(1 if side == "before" else 1000).bfloat16().eval()
    return Workload(model, [(torch.randn(2, 16, 32).bfloat16(), guidance * 1000 if side == "before" else guidance)])
