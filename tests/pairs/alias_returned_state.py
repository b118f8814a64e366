"""A window update is rewritten with slice_scatter; inductor then returns the state itself, not a copy."""

import torch

EXPECT = "aliasing"


def _old(window, fresh):
    updated = torch.cat([fresh, window[2:]])
    window.copy_(updated)
    return updated


def _new(window, fresh):
    updated = torch.slice_scatter(window, fresh, 0, 0, 2)
    window.copy_(updated)
    return updated


def _calls(device):
    torch.manual_seed(0)
    window = torch.randn(6, 4, device=device)
    return [(window, torch.randn(2, 4, device=device)) for _ in range(3)]


def before(device):
    return _old, _calls(device)


def after(device):
    return _new, _calls(device)
