"""A control network, compiled with fullgraph=True, gains a look-up in its config that Dynamo cannot trace, so the
compiled call raises. PLANTED: the construct of the report traces today; this one reads the config through json."""

import json

import torch
from torch import nn

EXPECT = "not_compiled"
CASE = {"backend": "aot_eager", "fullgraph": True}


class Control(nn.Module):
    def __init__(self, look):
        super().__init__()
        self.look, self.config_text, self.conv = look, '{"extra": null}', nn.Conv2d(3, 4, 3)

    def forward(self, image):
        hidden = self.conv(image)
        if self.look and json.loads(self.config_text)["extra"] is not None:
            hidden = hidden + 1
        return hidden.relu()


def _make(look, device):
    torch.manual_seed(0)
    return Control(look).to(device), [(torch.randn(1, 3, 8, 8, device=device),)]


def before(device):
    return _make(False, device)


def after(device):
    return _make(True, device)
