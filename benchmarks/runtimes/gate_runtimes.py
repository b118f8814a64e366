"""A pretrained text encoder and LeRobot's ACT policy, each compiled, as an AOTInductor package and in ONNX Runtime.

It needs lerobot 0.4.4 and torchvision. With PLANT=1, each model computes something else when it is exported to ONNX.
"""

import importlib.util
import os
import sys

import torch
import torch.nn.functional as F
from gate_aoti import encoder

from compile_gate import Call, Context, Workload, case

# The package's own `__init__` imports every policy, and some of them need another version of transformers.
sys.modules["lerobot.policies"] = importlib.util.module_from_spec(importlib.util.find_spec("lerobot.policies"))

from lerobot.configs.types import FeatureType, PolicyFeature  # noqa: E402
from lerobot.policies.act.modeling_act import ACT, ACTConfig  # noqa: E402

COMPILERS = ["compile", "aoti", "onnx"]
PLANT = "PLANT" in os.environ


@case(compiler=COMPILERS, devices="cpu")
def minilm(ctx: Context) -> Workload:
    """The planted difference is GELU's approximation, in one layer of six."""

    def gelu(x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x, approximate="tanh" if torch.onnx.is_in_onnx_export() else "none")

    workload = encoder(ctx, "sentence-transformers/all-MiniLM-L6-v2")
    if PLANT:
        workload.fn.encoder.encoder.layer[3].intermediate.intermediate_act_fn.forward = gelu
    return workload


@case(compiler=COMPILERS, devices="cpu")
def act(ctx: Context) -> Workload:
    """The weights are random. The planted difference is an image in BGR order."""
    inputs = {
        "observation.state": PolicyFeature(FeatureType.STATE, (14,)),
        "observation.images.top": PolicyFeature(FeatureType.VISUAL, (3, 96, 96)),
    }
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (14,))}
    config = ACTConfig(device="cpu", pretrained_backbone_weights=None, input_features=inputs, output_features=outputs)
    model = ACT(config).eval()

    def actions(state: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
        if PLANT and torch.onnx.is_in_onnx_export():
            image = image.flip(1)
        return model({"observation.state": state, "observation.images": [image]})[0]

    calls = [Call(torch.randn(1, 14), torch.rand(1, 3, 96, 96)) for _ in range(2)]
    return Workload(actions, calls, items=config.chunk_size)
