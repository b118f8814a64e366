"""A reinforcement-learning policy so small that compiling can make it slower."""

import torch
from torch import Tensor, nn

from compile_gate import Call, Context, Workload, case


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 64), nn.Tanh())
        self.actor, self.critic = nn.Linear(64, 2), nn.Linear(64, 1)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden = self.trunk(batch["obs"])
        return {"logits": self.actor(hidden), "value": self.critic(hidden).squeeze(-1)}


@case(mode=["default", "reduce-overhead"])
def policy(ctx: Context) -> Workload:
    torch.set_float32_matmul_precision("high")  # the baseline records it
    calls = [Call({"obs": torch.randn(8, 4, device=ctx.device)}) for _ in range(16)]  # fresh data on each call
    return Workload(ActorCritic().to(ctx.device).eval(), calls, items=8)
