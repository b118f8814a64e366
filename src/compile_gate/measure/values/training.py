"""What rounding does to trained weights. Adam gives a gradient that is only noise a step of full size."""

import dataclasses

import torch

from compile_gate.measure.values import closeness
from compile_gate.measure.values.recording import Key, Leaf, Recording

_NOISY = 0.1


def moved_weights(eager: Recording, number: int, key: Key) -> bool:
    """Whether a value comes after a training step, from which on the builds have slightly different weights."""
    return eager.trains[number] and (number > 0 or key.call != 0)


def without_noise_steps(key: Key, got: Leaf, want: Leaf, compiled: Recording, eager: Recording) -> Leaf:
    """The compiled weights, with eager's wherever the builds' gradients differed by much of their own size.

    Whether such gradients differ by more than rounding is for `gradients` to say.
    """
    assert got.values is not None and want.values is not None
    noisy = torch.zeros_like(want.values, dtype=torch.bool)
    gradients = [Key("gradients", call, f"{key.path}.grad") for call in eager.calls]
    for ours, theirs in zip(compiled.passes, eager.passes, strict=True):
        for each in (k for k in gradients if k in ours and k in theirs):
            a, b = ours[each].values, theirs[each].values
            if a is not None and b is not None and a.shape == b.shape == noisy.shape:
                noisy |= (closeness.wide(a) - closeness.wide(b)).abs() > _NOISY * closeness.wide(b).abs()
    return dataclasses.replace(got, values=torch.where(noisy, want.values, got.values))


def update_rms(weights: Leaf, start: Leaf | None) -> float | None:
    """How far training moved the weights."""
    if weights.values is None or start is None or start.values is None or start.values.shape != weights.values.shape:
        return None
    return closeness.finite_rms(closeness.wide(weights.values) - closeness.wide(start.values))
