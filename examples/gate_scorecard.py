"""The cost of deploying a checkpoint: `compile-gate check -k scorecard --param checkpoint=FILE --scorecard out.md`."""

import io
from pathlib import Path

import numpy as np
import torch
from zoo.robot import Policy, PolicyConfig, Served

from compile_gate import Call, Context, Metric, Reported, Workload, case


def untrained() -> bytes:
    torch.save({"weights": Policy(PolicyConfig()).state_dict(), "train_hours": 0.0}, buffer := io.BytesIO())
    return buffer.getvalue()


def workload(ctx: Context, checkpoint: str | None) -> Workload:
    data = Path(checkpoint).read_bytes() if checkpoint else untrained()
    saved, policy = torch.load(io.BytesIO(data), map_location="cpu"), Policy(PolicyConfig())
    policy.load_state_dict(saved["weights"])
    if ctx.compiled:  # stage by stage, so that each can be timed from outside its graph
        policy.embed_prefix, policy.denoise_step = (
            torch.compile(policy.embed_prefix),
            torch.compile(policy.denoise_step),
        )
    observations = [
        {
            "image": np.random.randint(256, size=(64, 64, 3), dtype=np.uint8),
            "words": np.random.randint(256, size=16),
            "noise": np.random.randn(16, 8).astype(np.float32),
        }
        for _ in range(3)
    ]
    return Workload(
        Served(policy, ctx.device).infer,
        [Call(observation) for observation in observations],
        self_compiled=True,
        state=[policy],
        context=torch.inference_mode,
        compare=lambda output: output["actions"],
        items=policy.config.horizon,
        stages={
            "prepare": Reported(lambda output: output["timing"]["prepare_ms"], unit="ms"),
            "prefix": (policy, "embed_prefix"),
            "denoising": (policy, "denoise_step"),
        },
        metrics={"checkpoint size": Metric(len(data), unit="B"), "training": Metric(saved["train_hours"], unit="h")},
    )


@case
def compiled(ctx: Context, checkpoint: str | None = None) -> Workload:
    return workload(ctx, checkpoint)


@case(eager_only=True)
def eager(ctx: Context, checkpoint: str | None = None) -> Workload:
    return workload(ctx, checkpoint)
