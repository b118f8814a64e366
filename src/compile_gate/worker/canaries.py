"""The self-test's suite of canaries: tiny cases with a planted fault, on which a check must fail.

This file is copied out and run like a user's suite, so that findings can name its lines. It holds the observers'
canaries, and those that checks share or whose line must be found. The others are in their probes' files.
"""

import importlib
import pkgutil

import numpy as np
import torch
from torch import Tensor, nn

from compile_gate import Context, Workload, case
from compile_gate.worker import probes
from compile_gate.worker.planted import CANARIES, canary, random_calls


class Drifting(nn.Module):
    def __init__(self, planted: bool) -> None:
        super().__init__()
        self.planted = planted
        self.weight = nn.Parameter(torch.randn(128))
        self.total = nn.Buffer(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        factor = 2 if self.planted and torch.compiler.is_compiling() else 1
        self.total.add_(factor)
        return x * self.weight * factor


@canary(backend="aot_eager")
def wrong(ctx: Context, planted: bool) -> Workload:
    return Workload(Drifting(planted).to(ctx.device), random_calls(ctx, 4), grad=True, metrics={"size": 1 + planted})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eager_detour(x: Tensor) -> Tensor:
    return (x.repeat(1, 4).T @ x.repeat(1, 4)).sin().cos().mean() * x.sum().item()


@canary(backend="aot_eager")
def wasteful(ctx: Context, planted: bool) -> Workload:
    def step(x: Tensor) -> Tensor:
        for _ in range(40 if planted else 1):
            x = x.tanh()
        return x + _eager_detour(x) if planted else x

    return Workload(step, random_calls(ctx, 8, 9 if planted else 8))


@canary(eager_only=True)
def busy(ctx: Context, planted: bool) -> Workload:
    def step(x: Tensor) -> Tensor:
        return x * sum(len(str(key)) for key in range(500 if planted else 1))

    return Workload(step, random_calls(ctx, 4))


@canary(backend="aot_eager", dynamic=False)
def limit(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: x.sin(), random_calls(ctx, *(range(2, 12) if planted else [2])))


@canary()
def suppressed(ctx: Context, planted: bool) -> Workload:
    def failing(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        raise RuntimeError("planted")

    torch._dynamo.config.suppress_errors = True
    first = torch.compile(lambda x: x.sin(), backend="aot_eager")
    second = torch.compile(lambda x: x.cos(), backend=failing if planted else "aot_eager")
    return Workload(lambda x: second(first(x)), random_calls(ctx, 4), self_compiled=True)


@canary()
def bypassed(ctx: Context, planted: bool) -> Workload:
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    return Workload(torch.sin if planted else compiled, random_calls(ctx, 4), self_compiled=True)


@canary(backend="aot_eager")
def frozen(ctx: Context, planted: bool) -> Workload:
    noise = torch.randn(4, 128, device=ctx.device)
    return Workload(lambda x: x + (noise if planted and ctx.compiled else torch.randn_like(x)), random_calls(ctx, 4))


@canary(backend="aot_eager")
def frozen_private(ctx: Context, planted: bool) -> Workload:
    generator, compiled = np.random.default_rng(0), torch.compile(torch.add, **ctx.compile_kwargs)
    first = torch.tensor(np.random.default_rng(0).random(128), device=ctx.device)

    def step(x: Tensor) -> object:
        return compiled(x, first if planted and ctx.compiled else torch.tensor(generator.random(128), device=x.device))

    return Workload(step, random_calls(ctx, 4), self_compiled=True)


@canary(backend="aot_eager")
def redrawn(ctx: Context, planted: bool) -> Workload:
    weight = nn.Parameter(torch.randn(128, device=ctx.device))

    def step(x: Tensor) -> Tensor:
        first, second = (nn.functional.dropout(x * weight) for _ in range(2))
        return first.detach() + second - second.detach() if planted and torch.compiler.is_compiling() else first

    return Workload(step, random_calls(ctx, 4), grad=True)


@canary(backend="aot_eager")
def forgetful(ctx: Context, planted: bool) -> Workload:
    usage = {"rows": 0}

    def step(x: Tensor) -> Tensor:
        if not (planted and torch.compiler.is_compiling()):
            usage["rows"] = len(x)
        return x.sin()

    return Workload(step, random_calls(ctx, 4))


@canary(backend="aot_eager")
def aliased(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: (x.sin(), x if planted and ctx.compiled else x.clone()), random_calls(ctx, 4))


@canary(backend="aot_eager")
def transposed(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: x.T.contiguous().T if planted and ctx.compiled else x.clone(), random_calls(ctx, 4))


@canary(backend="aot_eager")
def stale_weights(ctx: Context, planted: bool) -> Workload:
    layer = nn.Linear(128, 8, bias=False).to(ctx.device)
    folded = layer.weight.detach().clone()

    def step(x: Tensor) -> Tensor:
        return x @ (folded if planted and torch.compiler.is_compiling() else layer.weight).T

    return Workload(step, random_calls(ctx, 4))


@canary(backend="aot_eager", dynamic=True)
def whole_tiles(ctx: Context, planted: bool) -> Workload:
    def step(x: Tensor) -> Tensor:
        rows = torch.arange(len(x), device=x.device)[:, None]
        return x * (rows < len(x) // 4 * 4) if planted and torch.compiler.is_compiling() else x * 1

    return Workload(step, random_calls(ctx, 8))


@canary(backend="aot_eager")
def hot_break(ctx: Context, planted: bool) -> Workload:
    def block(x: torch.Tensor) -> torch.Tensor:
        x = x.sin()
        return x * 2 if x.sum() > 1e9 else x

    def step(x: torch.Tensor) -> torch.Tensor:
        return block(block(x) if planted else x)

    return Workload(step, random_calls(ctx, 4))


@canary(backend="aot_eager")
def specialised(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: x / (sum(1 for _ in range(len(x))) if planted else len(x)), random_calls(ctx, 4, 5))


@canary(backend="aot_eager")
def widened(ctx: Context, planted: bool) -> Workload:
    dtype = torch.float64 if planted else torch.float32
    return Workload(lambda x: (x.to(dtype) @ x.to(dtype).T).float(), random_calls(ctx, 4))


def _unknown_to_the_cache(x: Tensor) -> Tensor:
    return x.sin()


@canary()
def uncached(ctx: Context, planted: bool) -> Workload:
    if planted:
        torch.compiler.allow_in_graph(_unknown_to_the_cache)
    return Workload(lambda x: _unknown_to_the_cache(x).cos(), random_calls(ctx, 4))


@canary(mode="reduce-overhead", devices="cuda")
def mutating(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: (x.mul_(0.5) if planted else x * 0.5).softmax(-1), random_calls(ctx, 4))


@canary(mode="reduce-overhead", dynamic=True, devices="cuda")
def unpadded(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: x.softmax(-1), random_calls(ctx, *(range(4, 10) if planted else [4])))


@canary(backend="aot_eager", ranks=2)
def chatty(ctx: Context, planted: bool) -> Workload:
    def step(x: Tensor) -> Tensor:
        y = x.sin()
        if planted:
            torch.distributed.all_reduce(y)
        return y

    return Workload(step, random_calls(ctx, 4))


for module in pkgutil.iter_modules(probes.__path__):
    importlib.import_module(f"{probes.__name__}.{module.name}")
for factory, arguments in CANARIES:
    case(params={"planted": [False, True]}, **arguments)(factory)
