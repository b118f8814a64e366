"""A quick case, and cases that take minutes to compile."""

import torch

from compile_gate import Context, Workload, case


@case(devices=["cuda"])
def quick(ctx: Context) -> Workload:
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).to(ctx.device)
    return Workload(model, [(torch.randn(64, 256, device=ctx.device),)])


@case(params={"copy": range(4)}, devices=["cuda"])
def long_compile(ctx: Context, copy: int) -> Workload:
    def unrolled(x: torch.Tensor) -> torch.Tensor:
        for step in range(1500):  # each step has another constant, and so a kernel of its own
            x = (x * (1 + (step + copy) / 1e4)).softmax(-1).T
        return x

    return Workload(unrolled, [(torch.randn(256, 256, device=ctx.device),)])
