"""Noise for two augmented views moves into a custom op that is not marked as random.
In a training graph the two draws are merged, so both views get the SAME noise, which still varies per call.
Needs aot_eager or inductor."""

import torch

EXPECT = "randomness"


@torch.library.custom_op("corpus_rand::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(like)


noise.register_fake(lambda like: torch.empty_like(like))


def old(x):
    return x + torch.randn(x.shape, device=x.device), x + torch.randn(x.shape, device=x.device)


def new(x):
    return x + noise(x.detach()), x + noise(x.detach())


def _calls(device):
    torch.manual_seed(0)
    x = torch.randn(4, 8, device=device)
    return [(x.clone().requires_grad_(),) for _ in range(4)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
