"""Faults in a Llama 1B, in the compiled build alone.

The first three are small, and each must fail the check that it is named after. The last must be traced to its line.
"""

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


def scale_one_norm(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default):
        if any(path.endswith(".7.post_attention_layernorm") for path, _ in node.meta["nn_module_stack"].values()):
            with graph.inserting_before(node):
                smaller = graph.call_function(torch.ops.aten.mul.Tensor, (node.args[0], 0.5))
            smaller.meta.update(node.meta)
            node.update_arg(0, smaller)


@case
def compiler_pass(ctx: Context) -> Workload:
    """A pass of Inductor's halves the variance in one of 33 norms."""
    torch._inductor.config.post_grad_custom_pre_pass = scale_one_norm
    model, inputs = models.on_device("llama_1b", ctx.device, torch.bfloat16)
    return Workload(model.eval(), [Call(**inputs)])
