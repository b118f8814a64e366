"""Cases with several ranks. With SIDE=after, each does what its name says."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from compile_gate import Call, Workload, case

AFTER = os.environ.get("SIDE") == "after"
RANKS = int(os.environ.get("RANKS", "2"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(x))
        return x + self.down(hidden)


def batches(ctx, count=2):
    generator = torch.Generator().manual_seed(ctx.rank)
    return [Call(torch.randn(8, 32, generator=generator).to(ctx.device)) for _ in range(count)]


def mesh(ctx):
    return init_device_mesh(ctx.device.type, (ctx.world_size,))


def training(ctx, model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Workload(step, batches(ctx), self_compiled=True, grad=True, state=[model, optimizer])


def sharded(ctx, **settings):
    model = nn.Sequential(Block(), Block()).to(ctx.device)
    for layer in model:
        layer.compile()
        fully_shard(layer, mesh=mesh(ctx), **settings)
    return fully_shard(model, mesh=mesh(ctx), **settings)


@case(ranks=RANKS)
def ddp(ctx):
    return training(ctx, torch.compile(nn.parallel.DistributedDataParallel(Block().to(ctx.device))))


@case(ranks=RANKS)
def fsdp(ctx):
    return training(ctx, sharded(ctx))


@case(ranks=RANKS)
def fsdp_bfloat16(ctx):
    return training(ctx, sharded(ctx, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))


@case(ranks=RANKS)
def fsdp_compiled_whole(ctx):
    model = nn.Sequential(Block(), Block()).to(ctx.device)
    for part in (*model, model):
        fully_shard(part, mesh=mesh(ctx))
    return Workload(lambda x: model(x).sum(), batches(ctx), grad=True)


@case(ranks=RANKS)
def fsdp_inference(ctx):
    return Workload(sharded(ctx), batches(ctx), self_compiled=True)


@case(ranks=RANKS, params={"kind": ["ddp", "fsdp", "tensor_parallel"]})
def wrong_gradient_in_bfloat16(ctx, kind):
    class Scaled(Block):
        def forward(self, x):
            y = super().forward(x).sin().cos()
            return y * 1.25 - y.detach() * 0.25 if AFTER and torch.compiler.is_compiling() else y

    model = Scaled().to(ctx.device, torch.bfloat16)
    model.compile()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        fully_shard(model, mesh=mesh(ctx))
    else:
        parallelize_module(model, mesh(ctx), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return Workload(model, [Call(torch.randn(8, 32).to(ctx.device, torch.bfloat16))], self_compiled=True, grad=True)


@case(ranks=RANKS)
def tensor_parallel(ctx):
    model = parallelize_module(Block().to(ctx.device), mesh(ctx), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return Workload(model, [Call(torch.randn(8, 32, device=ctx.device))], grad=True)


@case(ranks=64, simulate=True)
def simulated(ctx):
    return training(ctx, sharded(ctx, reshard_after_forward=AFTER))


@case(ranks=2, simulate=True, backend="aot_eager")
def backward_on_another_thread(ctx):
    """On a GPU, a backward runs on a thread of autograd's, whose stack has none of the user's lines."""
    model, pool = Block().to(ctx.device), ThreadPoolExecutor(1)
    model.compile(**ctx.compile_kwargs)
    if AFTER:
        model.up.weight.register_hook(lambda gradient: pool.submit(dist.all_reduce, gradient).result())
    return training(ctx, model)


@case(ranks=RANKS, backend=["inductor", "aot_eager"])
def extra_all_reduce(ctx):
    def step(x):
        total = x.sin()
        dist.all_reduce(total)
        if AFTER:
            peak = x.amax()
            dist.all_reduce(peak, op=dist.ReduceOp.MAX)
            return total, peak
        return total

    return Workload(step, batches(ctx))


@case(ranks=RANKS, backend="aot_eager")
def wider_all_reduce(ctx):
    def step(x):
        total = x.repeat(8, 1).to(torch.float64 if AFTER else torch.float32)
        dist.all_reduce(total)
        return total.float()

    return Workload(step, batches(ctx))


@case(ranks=RANKS, backend="aot_eager")
def moved_all_reduce(ctx):
    def summed(x):
        dist.all_reduce(x)
        return x

    def step(x):
        if AFTER:
            return summed(x.sin())
        y = x.sin()
        dist.all_reduce(y)
        return y

    return Workload(step, batches(ctx))


@case(ranks=RANKS, backend="aot_eager")
def wrong_on_rank_1(ctx):
    factor = 1.1 if AFTER and ctx.rank == 1 else 1.0

    def step(x):
        y = x.sin()
        dist.all_reduce(y)
        z = y * (factor if torch.compiler.is_compiling() else 1.0)
        return z.cos()

    return Workload(step, batches(ctx))


@case(ranks=RANKS, backend="aot_eager")
def wrong_from_rank_1(ctx):
    factor = 1.1 if AFTER and ctx.rank == 1 else 1.0

    def step(x):
        share = x.sin() * (factor if torch.compiler.is_compiling() else 1.0)
        dist.all_reduce(share)
        return share.cos()

    return Workload(step, batches(ctx))


@case(ranks=RANKS, backend="aot_eager")
def recompile_on_rank_1(ctx):
    def step(x):
        total = x.sum(0)
        dist.all_reduce(total)
        return total

    last = torch.randn(7 if AFTER and ctx.rank == 1 else 8, 32, device=ctx.device)
    return Workload(step, [*batches(ctx), Call(last)])


@case(ranks=RANKS, backend="aot_eager")
def other_graph_on_rank_1(ctx):
    def step(x):
        y = x.sin()
        if AFTER and ctx.rank == 1:
            y = y.clamp(-2, 2)
        dist.all_reduce(y)
        return y

    return Workload(step, batches(ctx))


def after_the_graph(ctx, action):
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")

    def step(x):
        y = compiled(x)
        if AFTER and ctx.rank == 1:
            action(y)
        dist.all_reduce(y)
        return y

    return Workload(step, batches(ctx), self_compiled=True)


@case(ranks=RANKS)
def lone_broadcast(ctx):
    return after_the_graph(ctx, lambda y: dist.broadcast(y, 1))


@case(ranks=RANKS)
def lone_all_reduce(ctx):
    return after_the_graph(ctx, lambda y: dist.all_reduce(y.clone()))


@case(ranks=RANKS)
def exits(ctx):
    return after_the_graph(ctx, lambda y: os._exit(7))


@case(ranks=RANKS)
def raises(ctx):
    return after_the_graph(ctx, lambda y: y[99] if ctx.compiled else None)


@case(ranks=RANKS)
def hangs(ctx):
    return after_the_graph(ctx, lambda y: time.sleep(3600))


@case(ranks=RANKS, backend="aot_eager")
def as_under_torchrun(ctx):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")
    assert [os.environ[name] for name in names] == [str(ctx.rank), str(ctx.rank), str(RANKS), "127.0.0.1"]
    assert (dist.get_rank(), dist.get_world_size()) == (ctx.rank, ctx.world_size) and dist.is_torchelastic_launched()
    return Workload(lambda x: x + ctx.rank, batches(ctx))
