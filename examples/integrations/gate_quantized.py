"""A GPT whose linear layers torchao has quantized to int8."""

import torch
from zoo.gpt import GPT

from compile_gate import Call, Context, Workload, case


@case(requires="torchao")
def int8(ctx: Context) -> Workload:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = GPT(layers=1).to(ctx.device).eval()
    quantize_(model, Int8WeightOnlyConfig())
    return Workload(model, [Call(torch.randint(512, (4, 32), device=ctx.device), torch.arange(32, device=ctx.device))])
