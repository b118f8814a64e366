"""Local attention starts to remember its mask and the size that it was made for, and rebuilds it when the size changes.
The remembered size is guarded, so a clip of mixed sizes compiles again and again."""

import torch
from torch import nn

EXPECT = "recompile"
CASE = {"backend": "aot_eager", "dynamic": True}


def band(n):
    at = torch.arange(n)
    return (at[:, None] - at).abs() > 2


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def mask(self, n):
        return band(n)

    def forward(self, x):
        scores = self.proj(x) @ x.mT
        return scores.masked_fill(self.mask(x.shape[0]), -1e4).softmax(-1) @ x


class After(Before):
    band_mask, band_size = None, None

    def mask(self, n):
        if self.band_size != n:
            self.band_mask, self.band_size = band(n), n
        return self.band_mask


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(n, 8, device=device),) for n in (12, 12, 20, 20)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
