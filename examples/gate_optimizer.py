"""torchzero, whose one switch compiles its numerical kernels in max-autotune-no-cudagraphs."""

import torch
from torch import Tensor, nn

from compile_gate import Call, Context, Workload, case


@case(requires="torchzero")
def muon(ctx: Context) -> Workload:
    import torchzero as tz

    tz.enable_compilation(ctx.compiled)  # it latches once on, which is harmless: each build has its own process
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 64, bias=False)).to(ctx.device)
    optimizer = tz.Optimizer(model.parameters(), tz.m.Orthogonalize(), tz.m.LR(0.02))

    def step(x: Tensor, target: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    calls = [Call(*torch.randn(2, 256, 64, device=ctx.device)) for _ in range(3)]
    return Workload(step, calls, self_compiled=True, grad=True, state=[model])
