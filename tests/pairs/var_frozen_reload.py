"""A server switches on Inductor's freezing. Weights are folded into the compiled code, so a later load_state_dict
is ignored."""

from torch import nn

from compile_gate import Do, Workload

EXPECT = "variations"


def _net():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()


def workload(ctx, side, reveal=False):
    import torch._inductor.config

    torch._inductor.config.freezing = side == "after"
    torch.manual_seed(0)
    model, newer = _net(), _net().state_dict()
    calls = [(torch.randn(2, 3, 8, 8),) for _ in range(2)]
    if reveal:
        calls.insert(1, Do(lambda: model.load_state_dict(newer)))
    return Workload(model, calls)
