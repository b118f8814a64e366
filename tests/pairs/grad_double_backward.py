"""A gradient penalty is added to the loss; the compiled side cannot differentiate twice and raises."""

import torch
from torch import nn

EXPECT = "not_compiled"
CASE = {"backend": "aot_eager"}


class Critic(nn.Module):
    def __init__(self, penalty):
        super().__init__()
        self.net, self.penalty = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), penalty

    def forward(self, x):
        score = self.net(x).mean()
        if self.penalty:
            (slope,) = torch.autograd.grad(score, x, create_graph=True)
            score = score + slope.square().sum()
        return score


def _make(penalty, device):
    torch.manual_seed(0)
    return Critic(penalty).to(device), [(torch.randn(4, 8, device=device, requires_grad=True),)]


def before(device):
    return _make(False, device)


def after(device):
    return _make(True, device)
