"""Faults and harmless changes that need CUDA. A case's docstring names the check that its change must fail."""

import os

import torch
from torch import nn

from compile_gate import Workload, case

AFTER = os.environ["SIDE"] == "after"


def xs(ctx, *shape):
    return [(torch.randn(shape or (4, 8), device=ctx.device),) for _ in range(3)]


def by_hand(ctx, fn, copies_input=True):
    calls = xs(ctx)
    if not ctx.compiled:
        return Workload(fn, calls, self_compiled=True)
    graph, static = torch.cuda.CUDAGraph(), calls[0][0].clone()
    with torch.cuda.graph(graph):
        result = fn(static)

    def replay(x):
        if copies_input:
            static.copy_(x)
        graph.replay()
        return result

    return Workload(replay, calls, self_compiled=True)


@case
def stale_input_on_replay(ctx):
    """numerics"""
    return by_hand(ctx, lambda x: x.sin(), copies_input=not AFTER)


@case
def host_randomness_captured(ctx):
    """randomness"""
    return by_hand(ctx, lambda x: x + (torch.randn(()).item() if AFTER else torch.randn((), device=x.device)))


@case(mode="reduce-overhead")
def temporary_in_a_graph(ctx):
    """memory"""
    weight = torch.randn(64, 65536 if AFTER else 1024, device=ctx.device)
    return Workload(lambda x: (x @ weight).amax(-1), xs(ctx, 256, 64))


@case
def copy_from_the_host(ctx):
    """host_syncs"""
    inner, scale = torch.compile(lambda x, s: x * s), torch.ones(8, device="cpu" if AFTER else ctx.device)
    return Workload(lambda x: inner(x, scale.to(x.device)), xs(ctx), self_compiled=True)


@case(mode="reduce-overhead")
def graphed_training_with_dropout(ctx):
    """none"""
    return Workload(
        nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 8)).to(ctx.device), xs(ctx), grad=True
    )


@case
def bf16_transformer(ctx):
    """none"""
    layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0, batch_first=True).to(ctx.device, torch.bfloat16)
    return Workload(layer, [(x.bfloat16(),) for (x,) in xs(ctx, 2, 64, 128)], grad=True)
