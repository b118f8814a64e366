"""The compiled model keeps using batch statistics after .eval(). PLANTED (torch now guards `training`): the mode is
read through a helper that is marked constant. The project's test trains, and never validates."""

import torch
from torch import nn

from compile_gate import Do, Workload

EXPECT = "variations"
CASE = {"backend": "aot_eager"}
RUN = {}


@torch.compiler.assume_constant_result
def is_training():
    return RUN["model"].training


class Normed(nn.Module):
    def __init__(self, helper):
        super().__init__()
        self.helper, self.proj = helper, nn.Linear(8, 8)
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("var", torch.ones(8))

    def forward(self, x):
        training = is_training() if self.helper else self.training
        return nn.functional.batch_norm(self.proj(x), self.mean, self.var, training=training)


def workload(ctx, side, reveal=False):
    torch.manual_seed(0)
    model = RUN["model"] = Normed(side == "after")
    calls = [(torch.randn(16, 8),) for _ in range(2)]
    if reveal:
        calls.insert(1, Do(model.eval))
    return Workload(model, calls, grad=True)
