"""Cases for AOTInductor. With SIDE=after, each does what its name says."""

import os
import tempfile

import torch
from torch import nn

from compile_gate import Call, Workload, case

AFTER = os.environ.get("SIDE") == "after"
ROWS = {"x": {0: torch.export.Dim("rows")}}


class Counting(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.linear, self.seen = nn.Linear(32, width), nn.Buffer(torch.zeros(width))

    def forward(self, x):
        self.seen.add_(1)
        return self.linear(x).relu() * self.seen


def rows(ctx, *counts):
    return [Call(torch.randn(count, 32, device=ctx.device)) for count in counts]


@case(compiler=["compile", "aoti"])
def refactored(ctx):
    model = Counting().to(ctx.device)

    def step(x):
        return torch.sin(model(x)) if AFTER else model(x).sin()

    return Workload(step, rows(ctx, 1, 4, 9), dynamic_shapes=ROWS, state=[model])


@case(compiler="aoti")
def wrong_for_one_shape(ctx):
    def step(x):
        limit = 4 if AFTER and torch.compiler.is_exporting() else 100
        return x.sin() * (torch.arange(x.shape[0], device=x.device) < limit)[:, None]

    return Workload(step, rows(ctx, 4, 9), dynamic_shapes=ROWS)


@case(compiler="aoti")
def grown(ctx):
    return Workload(Counting(8192 if AFTER else 32).to(ctx.device), rows(ctx, 4))


@case(compiler="aoti")
def branching(ctx):
    def step(x):
        if AFTER and x.sum() > 0:
            return x.cos()
        return x.sin()

    return Workload(step, rows(ctx, 4))


@case(compiler="aoti")
def undeclared_shape(ctx):
    return Workload(lambda x: x.sin(), rows(ctx, 4, 3 if AFTER else 4))


@case
def no_longer_loaded(ctx):
    model, calls = nn.Sequential(nn.Linear(32, 32), nn.GELU()).to(ctx.device), rows(ctx, 4)
    if ctx.compiled and not AFTER:
        with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
            torch._inductor.aoti_compile_and_package(torch.export.export(model, calls[0].args), package_path=file.name)
            model = torch._inductor.aoti_load_package(file.name)
    return Workload(model, calls, self_compiled=True)
