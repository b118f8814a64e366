"""CUDA graphs captured by hand with tensordict's CudaGraphModule, with and without torch.compile inside."""

from typing import Any

import torch
from torch import Tensor, nn

from compile_gate import Call, Context, Workload, case

INSIDE = {"inside": ["eager", "compiled"]}
NEEDS = ["tensordict", "torch>=2.11"]


def captured(ctx: Context, fn: Any, inside: str, calls: list[Call], **workload: Any) -> Workload:
    from tensordict.nn import CudaGraphModule

    if ctx.compiled:
        keys = {name: getattr(fn, name) for name in ("in_keys", "out_keys") if hasattr(fn, name)}
        fn = CudaGraphModule(torch.compile(fn) if inside == "compiled" else fn, warmup=2, **keys)
    info = {"CUDA graph": "captured" if ctx.device.type == "cuda" else "none: the wrapper falls back to eager"}
    return Workload(fn, calls, self_compiled=True, info=info, **workload)


@case(params=INSIDE, requires=NEEDS)
def explore(ctx: Context, inside: str) -> Workload:
    """The noise must be fresh on every replay."""
    calls = [Call(torch.randn(16, 8, device=ctx.device)) for _ in range(3)]
    return captured(ctx, lambda action: action + 0.1 * torch.randn_like(action), inside, calls)


@case(params=INSIDE, requires=NEEDS)
def update(ctx: Context, inside: str) -> Workload:
    """Every replay must move the parameters as eager does."""
    model = nn.Linear(8, 8).to(ctx.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    calls = [Call(torch.randn(16, 8, device=ctx.device)) for _ in range(4)]
    return captured(ctx, step, inside, calls, grad=True, state=[model])


@case(params={**INSIDE, "writes": ["in_place", "copy", "other"]}, requires=NEEDS)
def module(ctx: Context, inside: str, writes: str) -> Workload:
    """The output and every TensorDict that was passed in are compared."""
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule

    def batch(**entries: Tensor) -> TensorDict:
        return TensorDict(entries, batch_size=[16], device=ctx.device)

    net = nn.Linear(8, 2).to(ctx.device)
    policy = TensorDictModule(net, in_keys=["obs"], out_keys=["action"], inplace=writes != "copy")
    outs = [{"tensordict_out": batch()} if writes == "other" else {} for _ in range(4)]
    return captured(ctx, policy, inside, [Call(batch(obs=torch.randn(16, 8)), **out) for out in outs], state=[net])
