"""A bfloat16 bigram language model starts returning float32 logits.
Eager and compiled still agree, but peak memory at least doubles."""

import torch
from torch import nn

EXPECT = "memory"


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 4096, dtype=torch.bfloat16).requires_grad_(False)

    def forward(self, tokens):
        return self.table(tokens)


class After(Before):
    def forward(self, tokens):
        return self.table(tokens).float()


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randint(16, (256,), device=device),) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    return _make(After, device)
