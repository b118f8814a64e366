"""Every third architecture takes a training step under bfloat16 autocast. The others run inference in bfloat16."""

from typing import Any

import torch
from small_configs import BUILDERS

from compile_gate import Call, Context, Workload, case

TRAINED = list(BUILDERS)[::3]
INFERRED = [name for name in BUILDERS if name not in TRAINED]


def on_device(name: str, device: torch.device, dtype: torch.dtype) -> tuple[torch.nn.Module, dict[str, Any]]:
    model, inputs = BUILDERS[name]()
    for key, tensor in inputs.items():
        inputs[key] = tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
    return model.to(device, dtype), inputs


@case(params={"name": INFERRED})
def infer(ctx: Context, name: str) -> Workload:
    model, inputs = on_device(name, ctx.device, torch.bfloat16)
    return Workload(model.eval(), [Call(**inputs)])


@case(params={"name": TRAINED})
def train(ctx: Context, name: str) -> Workload:
    model, inputs = on_device(name, ctx.device, torch.float32)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    if ctx.compiled:
        model.compile()

    def step(**batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(ctx.device.type, torch.bfloat16):
            output = model(**batch)
        prediction = (output if isinstance(output, torch.Tensor) else output[0]).float()
        target = torch.arange(prediction.numel(), device=ctx.device).sin().view(prediction.shape)
        loss = torch.nn.functional.mse_loss(prediction, target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Workload(step, [Call(**inputs)], self_compiled=True, grad=True, state=[model, optimizer])
