"""One rank's part of a Llama 8B training step under FSDP2 on 64 ranks.

A CPU can run it, slowly, with `--param layers=1 --param length=32`.
"""

import models
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from compile_gate import Call, Context, Workload, case


@case(ranks=64, simulate=True)
def llama_8b(ctx: Context, layers: int = 32, length: int = 1024) -> Workload:
    with torch.device("meta"):
        model = models.llama(4096, layers, 32, 14336, tied=False)
    mesh = init_device_mesh(ctx.device.type, (ctx.world_size,))
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for layer in model.model.layers:
        layer.compile(**ctx.compile_kwargs)
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(model, mesh=mesh, mp_policy=precision).to_empty(device=ctx.device)
    for tensor in (*model.parameters(), *model.buffers()):
        getattr(tensor.detach(), "to_local", tensor.detach)().normal_(std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    calls = [Call(models.tokens(1, length).to(ctx.device))]
    return Workload(step, calls, self_compiled=True, grad=True, state=[model, optimizer])
