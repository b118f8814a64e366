"""A token counter on the module is now bumped through a local helper class; compiled, it never moves."""

import torch
from torch import nn

EXPECT = "side_effect"
CASE = {"backend": "aot_eager"}


class Encoder(nn.Module):
    def __init__(self, helper):
        super().__init__()
        self.proj = nn.Linear(8, 8)
        self.usage = usage = {"rows": 0}

        class Meter:
            def note(self, rows):
                usage["rows"] = rows

        self.meter = Meter if helper else None

    def forward(self, x):
        if self.meter is None:
            self.usage["rows"] = x.shape[0]
        else:
            self.meter().note(x.shape[0])
        return self.proj(x).relu()


def _make(helper, device):
    torch.manual_seed(0)
    return Encoder(helper).to(device), [(torch.randn(4, 8, device=device),) for _ in range(2)]


def before(device):
    return _make(False, device)


def after(device):
    return _make(True, device)
