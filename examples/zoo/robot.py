"""A flow-matching robot policy: an image and language prefix, then a loop that denoises a chunk of actions."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.gpt import Block


@dataclass(frozen=True)
class PolicyConfig:
    width: int = 64
    horizon: int = 16
    joints: int = 8
    steps: int = 4
    compile_model: bool = False
    compile_mode: str = "max-autotune"


class Policy(nn.Module):
    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config = config
        self.patches, self.words = nn.Conv2d(3, config.width, 16, stride=16), nn.Embedding(256, config.width)
        self.backbone, self.expert = Block(config.width), Block(config.width)
        self.actions_in, self.actions_out = (
            nn.Linear(config.joints, config.width),
            nn.Linear(config.width, config.joints),
        )
        if config.compile_model:
            self.forward = torch.compile(self.forward, mode=config.compile_mode)
            self.sample_actions = torch.compile(self.sample_actions, mode=config.compile_mode)

    def embed_prefix(self, image: Tensor, words: Tensor) -> Tensor:
        tokens = torch.cat([self.patches(image).flatten(2).transpose(1, 2), self.words(words)], 1)
        return self.backbone(tokens, causal=False)

    def denoise_step(self, prefix: Tensor, actions: Tensor, t: Tensor) -> Tensor:
        tokens = torch.cat([prefix, self.actions_in(actions) + t[:, None, None]], 1)
        return self.actions_out(self.expert(tokens, causal=False)[:, -self.config.horizon :])

    def forward(self, image: Tensor, words: Tensor, actions: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """The training loss of each action."""
        noisy = torch.lerp(actions, noise, t[:, None, None])
        return (self.denoise_step(self.embed_prefix(image, words), noisy, t) - (noise - actions)).square()

    def sample_actions(self, image: Tensor, words: Tensor, noise: Tensor) -> Tensor:
        prefix, actions = self.embed_prefix(image, words), noise
        for step in range(self.config.steps):
            t = torch.full_like(noise[:, 0, 0], 1 - step / self.config.steps)
            actions = actions - self.denoise_step(prefix, actions, t) / self.config.steps
        return actions


class Served:
    """The policy as a robot's server calls it: numpy in, numpy out, and its own timing beside the actions."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy, self.device = policy.to(device).eval(), device

    def infer(self, observation: dict[str, np.ndarray]) -> dict[str, Any]:
        began = time.perf_counter()
        image, words, noise = (
            torch.from_numpy(observation[key]).to(self.device)[None] for key in ("image", "words", "noise")
        )
        image = image.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        prepared = time.perf_counter()
        actions = self.policy.sample_actions(image, words, noise)[0].cpu().numpy()
        timing = {"prepare_ms": (prepared - began) * 1e3, "infer_ms": (time.perf_counter() - began) * 1e3}
        return {"actions": actions, "timing": timing}
