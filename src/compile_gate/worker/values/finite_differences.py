"""Checks a backward against its own forward, for gradients that randomness keeps from being compared with eager's.

With a fixed seed, a forward is a deterministic function. So a small step of the weights along their gradient must
change the loss by as much as the gradient predicts. A backward that draws a new dropout mask fails this test.
"""

import functools
import itertools
import math
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from compile_gate.schema.values import SlopeTrial
from compile_gate.torch_compat import autograd, tensors
from compile_gate.worker.values import calls
from compile_gate.worker.values.keys import Key
from compile_gate.worker.workload.driver import SEED, Driver

# How far a step moves the loss, as a share of its size. Rounding swamps small steps, and curvature distorts large ones.
_STEPS = (1e-2, 1e-1, 1e-3, 1.0, 1e-4)
# A fault stands out more in one group of gradients than in all at once. In a small model the ratio is noisy, so it gets
# more groups and more seeds.
_SMALL_ELEMENTS = 2**20
_GROUPS, _GROUPS_IF_SMALL = 3, 8
_SEEDS, _SEEDS_IF_SMALL = 2, 4
_CALLS_FOR_ALL_GROUPS = 64
_MAX_GROUP_ELEMENTS = 2**27  # a group's weights and gradients are copied


def _groups(leaves: dict[str, torch.Tensor], count: int) -> list[dict[str, torch.Tensor]]:
    """Split the leaves into at most `count` groups of neighbours, which in a model belong to the same layers.

    A group drops its largest leaves until it fits in `_MAX_GROUP_ELEMENTS`.
    """
    named = list(leaves.items())
    groups = []
    for number in range(count):
        start = len(named) * number // count
        end = len(named) * (number + 1) // count
        group = sorted(named[start:end], key=_size)
        totals = itertools.accumulate(map(_size, group))
        fitting = {path for (path, _), total in zip(group, totals, strict=True) if total <= _MAX_GROUP_ELEMENTS}
        groups.append({path: leaf for path, leaf in named if path in fitting})
    return [group for group in groups if group]


def _size(named: tuple[str, torch.Tensor]) -> int:
    return named[1].numel()


@dataclass
class _Experiment:
    """A finite-difference test of one call, for one group of its leaves and with one seed."""

    driver: Driver
    call: int
    leaves: list[torch.Tensor]
    seed: int

    def __post_init__(self) -> None:
        self._gradients: dict[int, torch.Tensor] = {}
        self._size = self._run(0.0)[1]
        self._squares = sum(float(gradient.double().square().sum()) for gradient in self._gradients.values())

    def _on_gradient(self, key: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            with tensors.unobserved():
                self._gradients[key] = gradient.to_dense() + self._gradients.get(key, 0)

    def _move(self, undo: ExitStack, rate: float) -> float:
        """Step the leaves along the gradient, and return the loss change predicted for the step as it was rounded."""
        predicted = 0.0
        with tensors.unobserved():
            for leaf in self.leaves:
                gradient = self._gradients.get(id(leaf))
                if gradient is not None:
                    start = leaf.detach().clone()
                    undo.callback(leaf.detach().copy_, start)
                    leaf.add_(gradient, alpha=rate)
                    predicted += float(((leaf - start) * gradient.float()).sum(dtype=torch.float64))
        return predicted

    def _run(self, rate: float) -> tuple[float, float, float]:
        """Run a pass with a step of `rate`, and return the loss, its size and its predicted change.

        If `rate` is zero, the pass records the gradients.
        """
        on_gradient = torch.compiler.disable(self._on_gradient)
        loss = size = predicted = 0.0
        with ExitStack() as after_the_pass:
            for index in self.driver.one_pass(self.seed):
                if index != self.call:
                    self.driver.invoke(index)
                    continue
                predicted = self._move(after_the_pass, rate)
                with ExitStack() as hooks, autograd.noting_objectives() as objectives:
                    if not rate:
                        for leaf in self.leaves:
                            hooks.callback(leaf.register_hook(functools.partial(on_gradient, id(leaf))).remove)
                    self.driver.invoke(index)
                loss = sum(objective[0] for objective in objectives)
                size = sum(objective[1] for objective in objectives)
        return loss, size, predicted

    def ratio(self, step: float) -> float:
        """Return the measured change in the loss over the predicted one, or NaN. A correct backward gives about 1."""
        if not 0 < self._size * self._squares < math.inf:
            return math.nan
        rate = min(step * self._size / self._squares, 1e30)
        loss_up, _, predicted_up = self._run(rate)
        loss_down, _, predicted_down = self._run(-rate)
        if predicted_up > predicted_down:
            return (loss_up - loss_down) / (predicted_up - predicted_down)
        return math.nan


def _plateaus(ratios: list[float]) -> list[float]:
    """Return the ratios on which two neighbouring step sizes agree.

    Steps that are too long agree too, on a ratio near zero, since the loss cannot follow them. So a plateau does not
    count if another two neighbours are both much nearer to 1.
    """
    neighbours = list(itertools.pairwise(ratios))
    best_pair = min((max(abs(left - 1), abs(right - 1)) for left, right in neighbours), default=0.0)
    level = [
        (left + right) / 2
        for left, right in neighbours
        if abs(left - right) < min(abs(left - 1), abs(right - 1), 1) / 3
    ]
    return [ratio for ratio in level if abs(ratio - 1) <= 2 * best_pair]


def _trial(experiment: _Experiment, steps: list[float], tolerance: float) -> SlopeTrial | None:
    """Try the step sizes until one gives a ratio within `tolerance` of 1, and move that one to the front of `steps`.

    If none does, return the ratio nearest to 1, preferring one on which two step sizes agree.
    """
    ratios: dict[float, float] = {}
    for step in list(steps):
        ratio = experiment.ratio(step)
        if math.isfinite(ratio):
            ratios[step] = ratio
        if abs(ratio - 1) <= tolerance:
            steps.insert(0, steps.pop(steps.index(step)))
            return SlopeTrial(ratio=ratio, steady=True)
    plateaus = _plateaus([ratio for _, ratio in sorted(ratios.items())])
    candidates = plateaus or list(ratios.values())
    if not candidates:
        return None
    nearest = min(candidates, key=lambda ratio: abs(ratio - 1))
    return SlopeTrial(ratio=nearest, steady=bool(plateaus))


def measure(driver: Driver, call: int, tolerance: float, *, compiled: bool) -> dict[tuple[Key, ...], list[SlopeTrial]]:
    """Return the finite-difference trials for each group of a call's gradients.

    The compiled build tries further seeds if its first trial fails. Eager tries them as long as it passes, which shows
    that the method suits the code. It does not where a gradient is stopped on purpose, or where the loss has jumps.
    """
    leaves = {
        path: leaf
        for path, leaf in (calls.leaves_of(driver, call) | driver.unnamed).items()
        if type(leaf) in (torch.Tensor, torch.nn.Parameter)
        and leaf.is_floating_point()
        and leaf.layout == torch.strided
    }
    small = sum(leaf.numel() for leaf in leaves.values()) <= _SMALL_ELEMENTS
    most_groups = _GROUPS_IF_SMALL if small else _GROUPS
    count = max(1, min(most_groups, _CALLS_FOR_ALL_GROUPS // len(driver.calls)))
    found = {}
    steps = list(_STEPS)
    for group in _groups(leaves, count):
        trials: list[SlopeTrial] = []
        for number in range(_SEEDS_IF_SMALL if small else _SEEDS):
            experiment = _Experiment(driver, call, list(group.values()), SEED + 2 + number)
            trial = _trial(experiment, steps, tolerance)
            if trial is None:
                break
            trials.append(trial)
            passed = abs(trial.ratio - 1) <= tolerance
            if compiled and passed and number == 0:
                break
            if not compiled and not passed:
                break
        if trials:
            found[tuple(Key("gradients", call, f"{path}.grad") for path in group)] = trials
    return found
