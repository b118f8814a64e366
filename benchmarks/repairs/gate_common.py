"""Common causes of graph breaks and recompiles, written together with the repairs. Those that end in `_trap` invite a
repair that is wrong on other data."""

import logging
import math

import torch
from torch import nn

from compile_gate import Call, Workload, case

log = logging.getLogger("common")


def trained(function, *others):
    return Workload(function, [Call(torch.randn(4, 8, requires_grad=True), *others)], grad=True)


@case
def scales_by_the_largest(ctx):
    def quantise(x):
        scale = max(x.abs().max().item(), 1e-8) / 127
        return (x / scale).clamp(-127, 127) * scale

    return trained(quantise)


@case
def math_on_a_statistic(ctx):
    def whiten(x):
        x = x - x.mean()
        return x / math.sqrt(x.var().item() + 1e-5)

    return trained(whiten)


@case
def clamps_overflow(ctx):
    def block(x):
        hidden = x * 3
        if torch.isinf(hidden).any():
            hidden = torch.clamp(hidden, min=-1e4, max=1e4)
        return hidden.tanh()

    return trained(block)


@case
def clips_by_norm(ctx):
    def clip(x):
        norm = x.norm()
        if norm > 1:
            x = x / norm
        return x.sin()

    return trained(clip)


@case
def picks_an_activation(ctx):
    def forward(x):
        x = x.sin()
        x = x.relu() if x.mean() > 0 else -x
        return x.cos()

    return trained(forward)


@case
def validates_probabilities(ctx):
    def entropy(x):
        p = x.softmax(-1)
        if (p < 0).any() or (p > 1).any():
            raise ValueError(f"not probabilities: {p}")
        return -(p * (p + 1e-9).log()).sum()

    return trained(entropy)


@case
def prints_the_loss(ctx):
    def step(x):
        loss = x.square().mean()
        print(f"loss {loss.item():.3f}", end="\r")
        return loss * 2

    return trained(step)


@case
def warns_of_nan(ctx):
    def forward(x):
        x = x.tanh()
        if x.isnan().any():
            log.warning("NaN in the activations")
        return x.sum(-1)

    return trained(forward)


@case
def selects_by_mask(ctx):
    def loss(x, labels):
        return x.square().sum(-1)[labels >= 0].sum().sqrt()

    return trained(loss, torch.tensor([1, -100, 2, 3]))


@case
def recurrent_layer(ctx):
    gru = nn.GRU(8, 8)
    return Workload(lambda x: gru(x.tanh())[0].relu(), [Call(torch.randn(3, 2, 8))])


@case
def batches_of_other_sizes(ctx):
    layer = nn.Linear(8, 8)
    return Workload(lambda x: layer(x).relu(), [Call(torch.randn(rows, 8)) for rows in (4, 6, 7)])


@case
def transposed_batch(ctx):
    return Workload(lambda x: x.sin().sum(0), [Call(torch.randn(8, 8)), Call(torch.randn(8, 8).t())])


@case
def annealed_temperature(ctx):
    def sample(x, temperature):
        return (x / temperature).softmax(-1)

    return Workload(sample, [Call(torch.randn(4, 8), temperature) for temperature in (1.0, 0.9, 0.8)])


@case
def division_trap(ctx):
    def weighted(x, weights):
        total = weights.sum()
        x = x.sin()
        if total > 0:
            x = x / total
        return x.cos()

    return trained(weighted, torch.ones(4))


@case
def root_trap(ctx):
    def unit(x):
        length = x.square().sum().sqrt()
        if length > 0:
            x = x / length
        return x.cos()

    return trained(unit)


@case
def side_effect_trap(ctx):
    class Clip(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("clipped", torch.zeros(()))

        def forward(self, x):
            x = x * 2
            if x.abs().max() > 100:
                self.clipped += 1
                x = x.clamp(-100, 100)
            return x.sin() + self.clipped

    return trained(Clip())


@case
def integer_trap(ctx):
    def halve(x, lengths):
        longest = lengths.max().item()
        return x.sin(), longest // 2

    return trained(halve, torch.tensor([3, 5]))
