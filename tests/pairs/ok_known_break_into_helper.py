"""A known log break is moved into a helper that does no tensor work.
The same two graphs run, but the break has a new function and stack, and Dynamo meets it in two frames."""

import logging

import torch

EXPECT = "none"
log = logging.getLogger("corpus.ok_known_break_into_helper")


def _report():
    log.debug("activated")


def _old():
    def step(x):
        h = x.relu()
        log.debug("activated")
        return h.mean(-1)

    return step


def _new():
    def step(x):
        h = x.relu()
        _report()
        return h.mean(-1)

    return step


def _calls(device):
    torch.manual_seed(0)
    return [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _old(), _calls(device)


def after(device):
    return _new(), _calls(device)
