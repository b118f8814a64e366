"""What one rank can show of NCCL on one GPU. With SIDE=after, each `new_` and `wrong_` case does what its name says."""

import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed._symmetric_memory as symm_mem

from compile_gate import Call, Workload, case

AFTER = os.environ.get("SIDE") == "after"


def batches(ctx):
    return [Call(torch.randn(8, 32, device=ctx.device)) for _ in range(2)]


def summed(x):
    total = x.sin()
    dist.all_reduce(total)
    return total.cos()


def summed_with_peak(x):
    peak = x.amax(0)
    dist.all_reduce(peak, op=dist.ReduceOp.MAX)
    return summed(x), peak


def planted(x):
    if AFTER:
        return summed_with_peak(x)
    return summed(x), x.amax(0)


def captured_by_hand(ctx, function):
    calls = batches(ctx)
    if not ctx.compiled:
        return Workload(function, calls, self_compiled=True)
    graph, static = torch.cuda.CUDAGraph(), torch.zeros(8, 32, device=ctx.device)
    function(static)
    # NCCL's watchdog thread queries events, which the default mode forbids during a capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function(static)

    def replay(x):
        static.copy_(x)
        graph.replay()
        return result

    return Workload(replay, calls, self_compiled=True)


def run_as(ctx, how, function):
    if how == "by_hand":
        return captured_by_hand(ctx, function)
    return Workload(torch.compile(function, mode=how), batches(ctx), self_compiled=True)


@case(ranks=1, params={"how": ["reduce-overhead", "by_hand"]})
def unchanged(ctx, how):
    return run_as(ctx, how, summed)


@case(ranks=1, params={"how": ["default", "reduce-overhead", "by_hand"]})
def new_all_reduce(ctx, how):
    return run_as(ctx, how, planted)


@case(ranks=1)
def of_each_style(ctx):
    @torch.compile(backend="aot_eager")
    def scattered(x):
        return functional.reduce_scatter_tensor(x.sin(), "sum", 0, dist.group.WORLD) + 1

    def step(x):
        y = scattered(x).clone()
        dist.all_reduce(y)
        dist.broadcast(y, 0, async_op=True).wait()
        return y

    return Workload(step, batches(ctx), self_compiled=True)


@case(ranks=1, backend="aot_eager")
def wrong_after_a_synchronous_collective(ctx):
    def step(x):
        y = summed(x)
        z = y * (1.1 if AFTER and torch.compiler.is_compiling() else 1.0)
        return z.tanh()

    return Workload(step, batches(ctx))


@case(ranks=1, eager_only=True)
def on_symmetric_memory(ctx):
    name = dist.group.WORLD.group_name
    buffer = symm_mem.empty(8, 32, device=ctx.device).zero_()
    symm_mem.rendezvous(buffer, name)

    def step(x):
        return torch.ops.symm_mem.one_shot_all_reduce(buffer.copy_(x), "sum", name).sin()

    return Workload(step, batches(ctx))


@case(ranks=1, eager_only=True)
def sent_to_itself(ctx):
    """One rank's collectives are plain copies, but a send and its receive launch a kernel of NCCL's."""

    def step(x):
        received = torch.empty_like(x)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 0), dist.P2POp(dist.irecv, received, 0)]):
            work.wait()
        return received.sin()

    return Workload(step, batches(ctx))
