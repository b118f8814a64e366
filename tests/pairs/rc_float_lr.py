"""A warm-up schedule hands the optimizer a Python float instead of filling a tensor.
The compiled optimizer step guards on the first learning rate and recompiles when it changes."""

import torch
from torch import nn

EXPECT = "recompile"
RATES = [0.01, 0.02, 0.03, 0.04, 0.05]


def _make(as_tensor, device):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(8, device=device))
    weight.grad = torch.randn(8, device=device)
    opt = torch.optim.Adam([weight], lr=torch.tensor(0.01) if as_tensor else 0.01, foreach=False)

    def step(lr):
        if as_tensor:
            opt.param_groups[0]["lr"].copy_(lr)
        else:
            opt.param_groups[0]["lr"] = lr
        opt.step()
        return weight.detach().clone()

    return step, [(torch.tensor(lr) if as_tensor else lr,) for lr in RATES]


def before(device):
    return _make(True, device)


def after(device):
    return _make(False, device)
