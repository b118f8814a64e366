"""A training step under FSDP2, with each block compiled: on two real ranks, and as rank 0 of 64."""

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from zoo.gpt import GPT

from compile_gate import Call, Context, Workload, case


def training(ctx: Context) -> Workload:
    model, mesh = GPT().to(ctx.device), init_device_mesh(ctx.device.type, (ctx.world_size,))
    for block in model.blocks:
        block.compile(**ctx.compile_kwargs)
        fully_shard(block, mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh)
    optimizer, positions = torch.optim.AdamW(model.parameters(), lr=1e-3), torch.arange(32, device=ctx.device)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens[:, :-1], positions).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    own_data = torch.Generator().manual_seed(ctx.rank)
    calls = [Call(torch.randint(512, (4, 33), generator=own_data).to(ctx.device)) for _ in range(2)]
    return Workload(step, calls, self_compiled=True, grad=True, state=[model, optimizer])


@case(ranks=2)
def train(ctx: Context) -> Workload:
    return training(ctx)


@case(ranks=64, simulate=True)
def at_scale(ctx: Context) -> Workload:
    return training(ctx)
