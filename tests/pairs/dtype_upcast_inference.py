"""At inference, float32 router scores are no longer cast back, so the experts are mixed in float32."""

import torch
from torch import nn

from compile_gate import Workload

EXPECT = "precision"


class Mixer(nn.Module):
    def __init__(self, restore):
        super().__init__()
        self.router, self.experts, self.restore = nn.Linear(32, 8), nn.Parameter(torch.randn(8, 32)), restore

    def forward(self, x):
        scores = self.router(x).float().sigmoid()
        if self.restore:
            scores = scores.to(x.dtype)
        return torch.tanh(scores @ self.experts.to(scores.dtype)).to(x.dtype)


def workload(ctx, side):
    model = Mixer(side == "before").to(ctx.device, torch.bfloat16)
    return Workload(model.eval(), [(torch.randn(64, 32).to(ctx.device, torch.bfloat16),)])
