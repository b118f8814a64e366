"""A policy that plans a chunk of actions at once, and hands them out one by one from a queue."""

from collections import deque

import torch
from zoo.robot import Policy, PolicyConfig

from compile_gate import Call, Context, Workload, case

HORIZON = 4


class Controller(Policy):
    def __init__(self, config: PolicyConfig) -> None:
        super().__init__(config)
        self.queue: deque[torch.Tensor] = deque()

    def select_action(self, image: torch.Tensor, words: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        if not self.queue:
            self.queue.extend(self.sample_actions(image, words, noise).transpose(0, 1))
        return self.queue.popleft()


@case
def select_action(ctx: Context) -> Workload:
    config = PolicyConfig(horizon=HORIZON, steps=2, compile_model=ctx.compiled, compile_mode="default")

    def observation() -> Call:
        image, noise = (torch.randn(1, *shape, device=ctx.device) for shape in ((3, 64, 64), (HORIZON, 8)))
        return Call(image, torch.randint(256, (1, 16), device=ctx.device), noise)

    calls = [observation() for _ in range(2 * HORIZON)]
    return Workload(Controller(config).to(ctx.device).eval().select_action, calls, self_compiled=True)
