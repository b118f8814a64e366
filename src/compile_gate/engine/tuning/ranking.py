"""Pure functions that choose the next way to try, and rank the ways that were measured."""

import dataclasses
import math
from collections.abc import Collection, Sequence

from compile_gate.schema.tuning import CompileSettings, TunedWay

# Times within this share count as equal. On an H100, the same launch-bound code varies by 2.3% between processes.
_TIE = 0.02
_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def ranked(ways: Sequence[TunedWay]) -> list[TunedWay]:
    """Return the ways from the best down. Of those about as fast as the fastest, the quickest to compile wins."""
    left, order = list(ways), []
    while left:
        fastest_us = min(way.latency_us for way in left)
        tied = [way for way in left if way.latency_us <= (1 + _TIE) * fastest_us]
        best = min(tied, key=lambda way: (round(way.compile_s), way.peak_bytes or math.inf, way.latency_us))
        order.append(best)
        left.remove(best)
    return order


def to_try(
    measured: Sequence[TunedWay], tried: Collection[CompileSettings], *, cuda: bool, shapes_vary: bool
) -> list[CompileSettings]:
    """Return the ways that are left to try, the most promising first.

    The values of `dynamic` come first. The best of them is then used for each mode, and for compiling block by block.
    `max-autotune` comes late, since it takes longest to compile. On a GPU it has two forms, with and without CUDA
    graphs. The form that suits the best way so far comes first, and the other comes last of all.
    """
    compiled = [way.settings for way in ranked(measured) if way.settings]
    best = compiled[0] if compiled else CompileSettings()
    whole = CompileSettings(dynamic=best.dynamic)
    ways = [CompileSettings()]
    if shapes_vary:
        ways += [CompileSettings(dynamic=False), CompileSettings(dynamic=True)]
    if cuda:
        ways.append(dataclasses.replace(whole, mode="reduce-overhead"))
    ways.append(dataclasses.replace(whole, blocks=True))
    autotuned = [dataclasses.replace(whole, mode="max-autotune")]
    if cuda:
        autotuned.append(dataclasses.replace(whole, mode="max-autotune-no-cudagraphs"))
        if best.mode not in _WITH_CUDA_GRAPHS:
            autotuned.reverse()
    ways.append(autotuned[0])
    if any(settings.blocks for settings in compiled):
        ways.append(dataclasses.replace(best, blocks=True))
    ways += [CompileSettings(dynamic=True), *autotuned[1:]]
    return [settings for settings in dict.fromkeys(ways) if settings not in tried]
