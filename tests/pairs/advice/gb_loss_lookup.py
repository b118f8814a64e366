"""The loss is no longer fixed: a property picks it by the class name with a regular expression, and warns once."""

import functools
import logging
import re

import torch
from torch import nn

EXPECT = "graph_break"
CASE = {"backend": "aot_eager"}
LOSSES = {"ForTokens": lambda logits, labels: nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


@functools.lru_cache(None)
def warn_once(text):
    logging.getLogger("pair").info(text)


class TinyForTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)

    @property
    def criterion(self):
        return LOSSES["ForTokens"]

    def forward(self, ids, labels):
        logits = self.head(self.embed(ids).tanh())
        return self.criterion(logits, labels)


class LookupForTokens(TinyForTokens):
    @property
    def criterion(self):
        names = re.findall("|".join(LOSSES), type(self).__name__)
        warn_once("No loss was configured, so it is taken from the class name.")
        return LOSSES[names[0]]


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randint(32, (2, 8)), torch.randint(32, (2, 8))) for _ in range(2)]


def before(device):
    return _make(TinyForTokens, device)


def after(device):
    return _make(LookupForTokens, device)
