"""A refactoring drops autocast, so every matrix product of a training step runs in float32."""

import torch
from torch import nn

from compile_gate import Workload

EXPECT = "precision"
CASE = {"backend": "aot_eager"}


def workload(ctx, side):
    model = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)).to(ctx.device)

    def loss(x):
        with torch.autocast(ctx.device.type, torch.bfloat16, enabled=side == "before"):
            return model(x).float().square().mean()

    return Workload(loss, [(torch.randn(32, 512, device=ctx.device),)], grad=True, state=[model])
