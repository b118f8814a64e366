"""A fused scale-and-shift norm, used in every block, is put under torch.compiler.disable."""

import torch
from torch import nn

EXPECT = "graph_break"
CASE = {"backend": "aot_eager"}


def modulate(x, scale):
    return nn.functional.layer_norm(x, x.shape[-1:]) * (1 + scale)


@torch.compiler.disable
def modulate_outside(x, scale):
    return modulate(x, scale)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.up, self.down = norm, nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x, scale):
        return x + self.down(self.up(self.norm(x, scale)).relu())


class Denoiser(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.blocks = nn.ModuleList(Block(norm) for _ in range(3))

    def forward(self, x, scale):
        for block in self.blocks:
            x = block(x, scale)
        return x


def _make(norm, device):
    torch.manual_seed(0)
    return Denoiser(norm).to(device), [(torch.randn(2, 8, 16), torch.randn(2, 1, 16)) for _ in range(2)]


def before(device):
    return _make(modulate, device)


def after(device):
    return _make(modulate_outside, device)
