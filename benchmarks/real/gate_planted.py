"""Three small faults in a Llama 1B, in the compiled build alone. Each must fail the check that it is named after."""

from typing import Any

import models
import torch

from compile_gate import Call, Context, Workload, case


def after_each_call(ctx: Context, fault: Any) -> Workload:
    """The fault lies outside the graph, so that the graph's compiled code is that of the unchanged model."""
    model, inputs = models.on_device("llama_1b", ctx.device, torch.bfloat16)
    compiled = torch.compile(model.eval())

    def call(**batch: torch.Tensor) -> Any:
        output = compiled(**batch)
        if ctx.compiled:
            fault(model, output)
        return output

    return Workload(call, [Call(**inputs)], self_compiled=True, state=[model])


@case
def numerics(ctx: Context) -> Workload:
    """One of 131 million logits is off by 2. They have a spread of 0.9, and rounding moves them by up to 0.2."""
    return after_each_call(ctx, lambda model, output: output.logits[0, 700, 54321].add_(2))


@case
def state(ctx: Context) -> Workload:
    """One of 1.2 billion weights moves by 0.01, which is half their spread."""
    return after_each_call(ctx, lambda model, output: model.model.layers[7].mlp.up_proj.weight[1234, 567].add_(0.01))


@case
def gradients(ctx: Context) -> Workload:
    """The gradient of one matrix is 1.1 times too large."""
    step, inputs, (model, optimizer) = models.training("llama_1b", ctx.device, ctx.compiled)
    if ctx.compiled:
        model.model.layers[7].mlp.up_proj.weight.register_hook(lambda gradient: gradient * 1.1)
    return Workload(step, [Call(**inputs)], self_compiled=True, grad=True, state=[model, optimizer])
