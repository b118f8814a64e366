"""One PR removes a known break (a log call) and adds another (a branch on data).
The numbers of breaks and graphs stay the same; only the identity of the break shows the new one."""

import logging

import torch

EXPECT = "graph_break"
log = logging.getLogger("corpus.gb_swapped")


def old(x):
    h = x.sin()
    log.debug("halfway")
    return h.cos()


def new(x):
    h = x.sin()
    if h.abs().max() > 2:
        h = h / 2
    return h.cos()


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return old, _calls(device)


def after(device):
    return new, _calls(device)
