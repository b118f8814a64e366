"""A policy runs its network only when its action queue is empty. The change runs it ten times for each chunk."""

import collections

import torch
from torch import nn

from compile_gate import Workload

EXPECT = "flops"
CASE = {"backend": "aot_eager"}


class Policy(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 100 * 6))
        self.steps, self._queue = steps, collections.deque(maxlen=100)

    def select_action(self, obs):
        if not self._queue:
            chunk = sum(self.net(obs) for _ in range(self.steps)) / self.steps
            self._queue.extend(chunk.view(-1, 100, 6).transpose(0, 1))
        return self._queue.popleft()


def workload(ctx, side):
    policy = Policy(1 if side == "before" else 10).to(ctx.device).eval()
    if ctx.compiled:
        policy.net = torch.compile(policy.net, **ctx.compile_kwargs)
    calls = [(torch.randn(4, 256, device=ctx.device),) for _ in range(3)]
    return Workload(policy.select_action, calls, self_compiled=True)
