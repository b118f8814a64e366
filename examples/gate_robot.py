"""A robot policy that compiles itself through a config flag. Its rules are in pyproject.toml."""

import torch
from zoo.robot import Policy, PolicyConfig

from compile_gate import Call, Context, Workload, case


def build(ctx: Context) -> Policy:
    config = PolicyConfig(compile_model=ctx.compiled, compile_mode=ctx.compile_kwargs["mode"])
    return Policy(config).to(ctx.device).eval()


def observation(ctx: Context) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(1, 3, 64, 64, device=ctx.device), torch.randint(256, (1, 16), device=ctx.device)


@case(mode="max-autotune")
def forward(ctx: Context) -> Workload:
    def call() -> Call:
        actions, noise = (torch.randn(1, 16, 8, device=ctx.device) for _ in range(2))
        return Call(*observation(ctx), actions, noise, t=torch.rand(1, device=ctx.device))

    return Workload(build(ctx), [call() for _ in range(3)], self_compiled=True)


@case(mode="max-autotune")
def sample_actions(ctx: Context) -> Workload:
    calls = [Call(*observation(ctx), noise=torch.randn(1, 16, 8, device=ctx.device)) for _ in range(3)]
    return Workload(build(ctx).sample_actions, calls, self_compiled=True, items=16)
