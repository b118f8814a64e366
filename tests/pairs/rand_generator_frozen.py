"""To remove a break, noise from a private Generator is drawn at trace time, so every compiled call gets the same."""

import torch
from torch import nn

EXPECT = "randomness"
CASE = {"backend": "aot_eager"}


def _make(frozen, device):
    torch.manual_seed(0)
    proj, generator = nn.Linear(8, 8).to(device), torch.Generator(device).manual_seed(5)

    def draw():
        return torch.randn(4, 8, generator=generator, device=device)

    draw = torch.compiler.assume_constant_result(draw) if frozen else draw
    return (lambda x: proj(x) + 0.1 * draw()), [(torch.randn(4, 8, device=device),)]


def before(device):
    return _make(False, device)


def after(device):
    return _make(True, device)
