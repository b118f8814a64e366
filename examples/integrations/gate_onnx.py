"""A text encoder and a robot policy, exported to ONNX and run in ONNX Runtime.

For pretrained weights, add `--param text_model=sentence-transformers/all-MiniLM-L6-v2`. To compare the runtimes, add
`--param compiler=compile --param compiler=aoti --param compiler=onnx --scorecard scorecard.md`.
"""

import torch
from gate_aoti import encoder as any_encoder
from zoo.robot import Policy, PolicyConfig

from compile_gate import Call, Context, Workload, case


@case(compiler=["onnx"], devices="cpu")
def encoder(ctx: Context, text_model: str | None = None) -> Workload:
    return any_encoder(ctx, text_model)


@case(compiler=["onnx"], devices="cpu")
def policy(ctx: Context) -> Workload:
    """The noise is an argument, so that both runtimes denoise the same."""
    calls = [Call(torch.randn(1, 3, 64, 64), torch.randint(256, (1, 16)), torch.randn(1, 16, 8)) for _ in range(3)]
    return Workload(Policy(PolicyConfig()).eval().sample_actions, calls, items=16)
