"""Wrong values, planted in the model's code and in a pass of Inductor's. `FAULTS` says where each one is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import small_models
import torch
from torch import Tensor, fx, nn
from torch.compiler import is_compiling

from compile_gate import Call, Context, Workload, case

aten = torch.ops.aten


class Around(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.register_buffer("average", torch.ones(()))


class Scaled(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x)
        if is_compiling():
            y = y * 1.05  # Scaled
        return y + 0.0


class OtherConstant(Around):
    def forward(self, x: Tensor) -> Tensor:
        limit = 0.3 if is_compiling() else 30.0
        y = self.inner(x)
        y = y.clamp(max=limit)  # OtherConstant
        return y + 0.0


class Skipped(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x)
        if not is_compiling():
            y = y - y.mean()  # Skipped
        return y + 0.0


class Shifted(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = torch.cat([self.inner(x)] * 2, 1)
        start = 1 if is_compiling() else 0
        y = y[:, start : start + x.shape[1]]  # Shifted
        return y + 0.0


class Louder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * 1.1  # WrongBackward


class WrongBackward(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x)
        return Louder.apply(y) if is_compiling() else y


class Detached(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x)
        if is_compiling():
            y = y.detach()  # Detached
        return y + 0.0


class Rounded(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x)
        if is_compiling():
            return y.round()  # Rounded
        return y + (y.round() - y).detach()


class OtherMomentum(Around):
    def forward(self, x: Tensor) -> Tensor:
        size = x.detach().abs().mean()
        self.average.lerp_(size, 0.5 if is_compiling() else 0.1)  # OtherMomentum
        return self.inner(x)


class Forgetful(Around):
    def forward(self, x: Tensor) -> Tensor:
        size = x.detach().abs().mean()
        if not is_compiling():
            self.average.add_(size)  # Forgetful
        return self.inner(x)


class InCode(NamedTuple):
    """The line is marked with the name of the class."""

    model: str
    part: str
    wrapper: type[Around]
    grad: bool = False


class InPass(NamedTuple):
    """The pass scales the result of the module's first such operator. `code` is a part of the line that calls it."""

    model: str
    part: str
    operator: Any
    code: str
    grad: bool = False


FAULTS: dict[str, InCode | InPass] = {
    "llama_scaled": InCode("llama", "0.mlp.act_fn", Scaled),
    "gpt2_other_constant": InCode("gpt2", "1.mlp.act", OtherConstant),
    "bert_skipped": InCode("bert", "0.intermediate.dense", Skipped),
    "t5_shifted": InCode("t5", "1.layer.1.DenseReluDense.wi", Shifted),
    "resnet_scaled": InCode("resnet", "1.layers.0.layer.0.convolution", Scaled),
    "vit_wrong_backward": InCode("vit", "1.layernorm_after", WrongBackward, grad=True),
    "llama_detached": InCode("llama", "1.mlp.up_proj", Detached, grad=True),
    "bert_rounded": InCode("bert", "1.intermediate.dense", Rounded, grad=True),
    "gpt2_other_momentum": InCode("gpt2", "0.ln_2", OtherMomentum),
    "vit_forgetful": InCode("vit", "0.layernorm_before", Forgetful),
    "llama_norm": InPass("llama", "1.post_attention_layernorm", aten.rsqrt.default, "torch.rsqrt("),
    "llama_projection": InPass("llama", "0.self_attn.v_proj", aten.mm.default, "self.v_proj("),
    "gpt2_gelu": InPass("gpt2", "0.mlp.act", aten.tanh.default, "torch.tanh("),
    "bert_gelu": InPass("bert", "1.intermediate.intermediate_act_fn", aten.erf.default, "self.act("),
    "t5_relu": InPass("t5", "0.layer.1.DenseReluDense.act", aten.relu.default, "self.act("),
    "vit_norm": InPass("vit", "1.layernorm_before", aten.rsqrt.default, "self.layernorm_before("),
    "llama_backward": InPass("llama", "1.mlp.down_proj", aten.mm.default, "self.down_proj(", grad=True),
    "gpt2_backward": InPass("gpt2", "0.mlp.c_fc", aten.mm.default, "torch.addmm(", grad=True),
    "bert_backward": InPass("bert", "0.intermediate.dense", aten.mm.default, "self.dense(", grad=True),
    "resnet_statistics": InPass("resnet", "embedder.normalization", aten.squeeze.dims, "self.normalization("),
}


def faulty_pass(fault: InPass) -> Callable[[fx.Graph], None]:
    def is_target(node: fx.Node) -> bool:
        owners = node.meta.get("fwd_nn_module_stack" if fault.grad else "nn_module_stack") or {}
        return node.target is fault.operator and any(path.endswith(fault.part) for path, _ in owners.values())

    def scale(graph: fx.Graph) -> None:
        for node in [node for node in graph.nodes if is_target(node)][:1]:
            with graph.inserting_after(node):
                scaled = graph.call_function(aten.mul.Tensor, (node, 1.1))
            scaled.meta.update(node.meta)
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    return scale


@case(params={"fault": list(FAULTS)})
def wrong(ctx: Context, fault: str) -> Workload:
    planted = FAULTS[fault]
    model, inputs = small_models.build(planted.model)
    if isinstance(planted, InCode):
        small_models.wrap(model, planted.part, planted.wrapper)
    else:
        torch._inductor.config.post_grad_custom_pre_pass = faulty_pass(planted)
    calls = [Call(**{name: value.to(ctx.device) for name, value in inputs.items()})]
    return Workload(model.to(ctx.device), calls, grad=planted.grad)
