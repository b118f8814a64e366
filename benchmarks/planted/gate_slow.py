"""Slowdowns, each planted in one module. The variable SLOWER turns them on."""

import os
from typing import NamedTuple

import small_models
import torch
from torch import Tensor, nn

from compile_gate import Call, Context, Workload, case

IS_SLOWER = bool(os.environ.get("SLOWER"))
BATCHES_ON_A_GPU = 256  # with one, its kernels are too short for half of these faults to slow them


class Around(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner


class Products(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x)
        for _ in range(4 * IS_SLOWER):
            y = y @ torch.eye(y.shape[-1], device=y.device)
        return y


class Sorting(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x)
        for _ in range(4 * IS_SLOWER):
            y = y + 1e-9 * y.sort(-1).values
        return y


class Pointwise(Around):
    def forward(self, x: Tensor) -> Tensor:
        y = self.inner(x)
        for _ in range(12 * IS_SLOWER):
            y = y + 1e-9 * y.sin().exp()
        return y


class Slowdown(NamedTuple):
    model: str
    part: str
    wrapper: type[Around]


FAULTS = {
    "llama_products": Slowdown("llama", "1.mlp.act_fn", Products),
    "llama_sorting": Slowdown("llama", "0.self_attn.o_proj", Sorting),
    "gpt2_pointwise": Slowdown("gpt2", "0.mlp.act", Pointwise),
    "gpt2_products": Slowdown("gpt2", "1.mlp.c_fc", Products),
    "bert_sorting": Slowdown("bert", "1.attention.self.key", Sorting),
    "bert_pointwise": Slowdown("bert", "0.intermediate.dense", Pointwise),
    "t5_products": Slowdown("t5", "0.layer.1.DenseReluDense.wi", Products),
    "t5_pointwise": Slowdown("t5", "1.layer.1.DenseReluDense.act", Pointwise),
    "vit_sorting": Slowdown("vit", "0.layernorm_after", Sorting),
    "resnet_sorting": Slowdown("resnet", "embedder.convolution", Sorting),
}


@case(params={"fault": list(FAULTS)})
def slow(ctx: Context, fault: str) -> Workload:
    model, inputs = small_models.build(FAULTS[fault].model, width=128, length=64)
    small_models.wrap(model, FAULTS[fault].part, FAULTS[fault].wrapper)
    batches = BATCHES_ON_A_GPU if ctx.device.type == "cuda" else 1
    call = Call(**{name: torch.cat([each] * batches).to(ctx.device) for name, each in inputs.items()})
    return Workload(model.eval().to(ctx.device), [call])
