"""A trainer wraps its network with torch.compile instead of calling .compile() on it. Every key of its checkpoints
gains `_orig_mod.`, so an uncompiled model cannot load them, or with strict=False loads nothing."""

import torch
from torch import nn

from compile_gate import Workload

EXPECT = "variations_warn"
CASE = {"backend": "aot_eager"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.b(self.a(x).tanh())


class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x):
        return self.net(x).square().mean()


def workload(ctx, side, reveal=False):
    torch.manual_seed(0)
    trainer = Trainer()
    if ctx.compiled and side == "before":
        trainer.net.compile(**ctx.compile_kwargs)
    elif ctx.compiled:
        trainer.net = torch.compile(trainer.net, **ctx.compile_kwargs)

    def with_keys(x):
        return trainer(x), len(Trainer().load_state_dict(trainer.state_dict(), strict=False).missing_keys)

    return Workload(
        with_keys if reveal else trainer, [(torch.randn(4, 8),)], grad=True, self_compiled=True, state=[trainer]
    )
