"""CUDA only. A scheduler finds its step with nonzero().item() inside a helper that was already excluded from compile.
Graphs and breaks stay the same, but each call now waits for the device."""

import torch

EXPECT = "host_sync"


@torch.compiler.disable
def _sigma_on_device(steps, sigmas, t):
    return (sigmas * (steps == t)).sum()


@torch.compiler.disable
def _sigma_via_host(steps, sigmas, t):
    return sigmas[(steps == t).nonzero().item()].clone()


def _make(lookup, device):
    torch.manual_seed(0)
    steps, sigmas = torch.arange(5, device=device), torch.linspace(1.0, 0.1, 5, device=device)

    def step(x, t):
        velocity = x.tanh()
        sigma = lookup(steps, sigmas, t)
        return x - sigma * velocity

    return step, [(torch.randn(4, 8, device=device), torch.tensor(i, device=device)) for i in range(5)]


def before(device):
    return _make(_sigma_on_device, device)


def after(device):
    return _make(_sigma_via_host, device)
