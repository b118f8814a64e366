"""The suite of the self-test: tiny cases with and without planted faults. It is copied out and run like a user's."""

import time

import torch
from torch import Tensor, nn

from compile_gate import Context, Workload, case

BOTH = {"planted": [False, True]}


def _calls(ctx: Context, *rows: int) -> list[tuple[Tensor]]:
    return [(torch.randn(count, 128, device=ctx.device),) for count in rows]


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


@case(params=BOTH, backend="aot_eager")
def wrong(ctx: Context, planted: bool) -> Workload:
    return Workload(Drifting(planted).to(ctx.device), _calls(ctx, 4), grad=True, metrics={"size": 1 + planted})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eager_detour(x: Tensor) -> Tensor:
    return (x.repeat(1, 4).T @ x.repeat(1, 4)).sin().cos().mean() * x.sum().item()


@case(params=BOTH, backend="aot_eager")
def wasteful(ctx: Context, planted: bool) -> Workload:
    def step(x: Tensor) -> Tensor:
        for _ in range(40 if planted else 1):
            x = x.tanh()
        return x + _eager_detour(x) if planted else x

    return Workload(step, _calls(ctx, 8, 9 if planted else 8))


@case(params=BOTH, backend="aot_eager", dynamic=False)
def limit(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: x.sin(), _calls(ctx, *(range(2, 12) if planted else [2])))


@case(params=BOTH)
def suppressed(ctx: Context, planted: bool) -> Workload:
    def failing(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        raise RuntimeError("planted")

    torch._dynamo.config.suppress_errors = True
    first = torch.compile(lambda x: x.sin(), backend="aot_eager")
    second = torch.compile(lambda x: x.cos(), backend=failing if planted else "aot_eager")
    return Workload(lambda x: second(first(x)), _calls(ctx, 4), self_compiled=True)


@case(params=BOTH)
def bypassed(ctx: Context, planted: bool) -> Workload:
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    return Workload(torch.sin if planted else compiled, _calls(ctx, 4), self_compiled=True)


@case(params=BOTH, backend="aot_eager")
def frozen(ctx: Context, planted: bool) -> Workload:
    noise = torch.randn(4, 128, device=ctx.device)
    return Workload(lambda x: x + (noise if planted and ctx.compiled else torch.randn_like(x)), _calls(ctx, 4))


@case(params=BOTH)
def unfused(ctx: Context, planted: bool) -> Workload:
    weight = torch.randn(128, 128, device=ctx.device)
    return Workload(lambda x: ((x.sin() if planted else x) @ weight).cos(), _calls(ctx, 4))


@case(params=BOTH, mode="reduce-overhead", devices="cuda")
def mutating(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: (x.mul_(0.5) if planted else x * 0.5).softmax(-1), _calls(ctx, 4))


@case(params=BOTH, eager_only=True)
def sleepy(ctx: Context, planted: bool) -> Workload:
    def step(x: Tensor) -> Tensor:
        time.sleep(0.02 if planted else 0)
        return x + 1

    return Workload(step, _calls(ctx, 4))
