"""Three unlike models for `explain --tune`: a launch-bound policy, a Llama 1B and a diffusion transformer."""

import models
import torch

from compile_gate import Call, Context, Workload, case


@case(params={"name": ["policy", "llama_1b", "dit"]})
def infer(ctx: Context, name: str) -> Workload:
    model, inputs = models.on_device(name, ctx.device, torch.bfloat16)
    return Workload(model.eval(), [Call(**inputs)])
