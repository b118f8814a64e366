"""Compiles one function under each way to plug code into Inductor. With SIDE=after, each turns a sine into a cosine."""

import functools
import os
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, decomposition, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import post_grad
from torch._inductor.pattern_matcher import Arg, CallFunction, PatternMatcherPass, register_graph_pattern

AFTER = os.environ["SIDE"] == "after"
SIN, COS = torch.ops.aten.sin.default, torch.ops.aten.cos.default


def rewrite(graph):
    for node in graph.nodes:
        if AFTER and node.target is SIN:
            node.target = COS


def sine(x):
    return x.cos() if AFTER else NotImplemented


class Rewrite(CustomGraphPass):
    def __call__(self, graph):
        rewrite(graph)

    def uuid(self):
        return "never changed"


def nothing(undo):
    return {}


def option(undo):
    return {"options": {"joint_custom_pre_pass": Rewrite()}}


def pattern(undo):
    patterns = PatternMatcherPass()
    register_graph_pattern(CallFunction(SIN, Arg()), pass_dict=patterns)(lambda match, x: rewrite(match.graph))
    undo.enter_context(mock.patch.dict(post_grad.pass_patterns[0].patterns, patterns.patterns))
    return {}


def own_lowering(undo):
    undo.enter_context(mock.patch.dict(lowering.lowerings))
    lowered = lowering.lowerings[COS if AFTER else SIN]
    lowering.register_lowering(SIN)(lambda x: lowered(x))
    return {}


def swapped_lowering(undo):
    undo.enter_context(mock.patch.dict(lowering.lowerings, {SIN: lowering.lowerings[COS if AFTER else SIN]}))
    return {}


def own_decomposition(undo):
    undo.enter_context(mock.patch.dict(decomposition.select_decomp_table(), {SIN: sine}))
    undo.enter_context(mock.patch.dict(decomposition.decompositions, {SIN: sine}))
    return {}


def patched_pass(undo):
    passes = compile_fx.post_grad_passes

    def with_rewrite(module, *args, **kwargs):
        rewrite(module.graph)
        passes(module, *args, **kwargs)

    undo.enter_context(mock.patch.object(compile_fx, "post_grad_passes", with_rewrite))
    return {}


def backend(undo):
    def inner(module, *args, **kwargs):
        rewrite(module.graph)
        module.recompile()
        return compile_fx.compile_fx_inner(module, *args, **kwargs)

    return {"backend": functools.partial(compile_fx.compile_fx, inner_compile=inner)}


for number, plug in enumerate(
    [option, pattern, own_lowering, swapped_lowering, own_decomposition, patched_pass, backend, nothing], 1
):
    torch.compiler.reset()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    with ExitStack() as undo:
        # Each has a graph of its own, and all share two kernels.
        x = torch.full((8,) + (1,) * number, 0.25)
        print(f"{plug.__name__}={torch.compile(lambda x: x.sin(), **plug(undo))(x).sum().item():.4f}")
    if counters["aot_autograd"]["autograd_cache_hit"] > hits:
        Path(f"{plug.__name__}.cached").touch()
