"""A function of jagged nested tensors is reworded; nothing changes."""

import torch
from torch import nn

EXPECT = "none"
CASE = {"backend": "aot_eager"}


def _make(wrap, device):
    torch.manual_seed(0)
    batch = torch.nested.nested_tensor_from_jagged(
        torch.randn(9, 8, device=device), torch.tensor([0, 2, 5, 9], device=device)
    )
    return wrap(nn.Linear(8, 8).to(device)), [(batch,)]


def before(device):
    return _make(lambda proj: nn.Sequential(proj, nn.ReLU()), device)


def after(device):
    return _make(lambda proj: nn.Sequential(nn.Sequential(proj), nn.ReLU()), device)
