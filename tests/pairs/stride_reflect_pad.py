"""Compiled, a padded image comes back contiguous where eager's is channels_last (planted: 2.13 has the fix)."""

import torch
import torch.nn.functional as F

EXPECT = "layout"
CASE = {"backend": "aot_eager"}


def _pad(image, layout):
    padded = F.pad(image, (1, 1, 1, 1), mode="reflect")
    return padded.clone(memory_format=layout if torch.compiler.is_compiling() else torch.channels_last)


def _old(image):
    return _pad(image, torch.channels_last)


def _new(image):
    return _pad(image, torch.contiguous_format)


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(2, 4, 6, 6, device=device).contiguous(memory_format=torch.channels_last),) for _ in range(2)]


def before(device):
    return _old, _calls(device)


def after(device):
    return _new, _calls(device)
