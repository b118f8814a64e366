"""Judging random values on the real build, whose random numbers are not eager's.

Both builds make many passes without reseeding. A sample of each value's elements then shows which values are
random, and whether compiling froze them, merged two draws into one, or changed their distribution.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from compile_gate.schema.values import Difference, DifferenceKind, Statistic
from compile_gate.schema.variants import REFERENCE, Variant
from compile_gate.worker.values import sketch
from compile_gate.worker.values.keys import Key
from compile_gate.worker.values.recording import file_of, load

_MAX_PAIRED = 4096
# Each test is set so that chance trips it in fewer than one case in 10,000.
_CHANCE = 1e-4
_T_ELEMENT, _T_POOLED, _T_BIAS = 10.0, 7.0, 3.0
_BIASES = 3  # as for values that are not random, compiled may lie this many times as far from the reference as eager


def _moving(draws: torch.Tensor) -> torch.Tensor:
    return (draws != draws[0]).any(0)


def _surprise_of_constant(constant: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """-log of the chance that, by luck, all of one build's draws hit the value that the other seldom has."""
    n, m = len(constant), len(other)
    hits = (other == other.mode(0).values).sum(0).double()
    chosen = torch.lgamma(hits + n + 1) - torch.lgamma(hits + 1)
    return torch.where(_moving(constant), 0.0, math.lgamma(n + m + 1) - math.lgamma(m + 1) - chosen)


def _t(a: torch.Tensor, b: torch.Tensor, allowance: torch.Tensor | float = 0.0) -> torch.Tensor:
    error = (a.var(0) / len(a) + b.var(0) / len(b)).sqrt()
    return ((a.mean(0) - b.mean(0)).abs() - allowance).clamp(min=0) / error.clamp(min=1e-300)


def _standardized(draws: torch.Tensor) -> torch.Tensor:
    centered = draws - draws.mean(0)
    return torch.nn.functional.normalize(centered, dim=0, eps=1e-300)


def _well_mixed(draws: torch.Tensor) -> torch.Tensor:
    """Elements whose draws could be ordered in so many ways that no other matches them by chance."""
    n = len(draws)
    hits = (draws == draws.mode(0).values).sum(0).double()
    orders = math.lgamma(n + 1) - torch.lgamma(hits + 1)
    two_valued = ((draws == draws.amax(0)) | (draws == draws.amin(0))).all(0)
    orders = orders - two_valued * torch.lgamma(n - hits + 1)
    heavy_tailed = _standardized(draws).square().amax(0) > 0.5
    return (orders > math.log(_MAX_PAIRED / 1e-2)) & ~heavy_tailed


@dataclass(frozen=True)
class Draws:
    """For each value, a table of draws by elements, or None if its shape varies."""

    eager: dict[Key, torch.Tensor | None]
    compiled: dict[Key, torch.Tensor | None]
    reference: dict[Key, torch.Tensor | None]  # empty unless a reference has drawn

    @classmethod
    def load(cls, folder: Path, eager: Variant, subject: Variant) -> "Draws | None":
        theirs, ours, exact = (load(file_of(folder, variant, "draws")) for variant in (eager, subject, REFERENCE))
        if theirs is None or ours is None:
            return None
        sides = (theirs, ours, exact or {})
        return cls(*({k: None if v is None else torch.from_numpy(v) for k, v in each.items()} for each in sides))

    @property
    def passes(self) -> int:
        return max((len(table) for table in self.compiled.values() if table is not None), default=1)

    def changes_shape(self, key: Key) -> bool:
        return key in self.eager and self.eager[key] is None

    def varies(self, key: Key) -> bool:
        tables = (side.get(key) for side in (self.eager, self.compiled))
        return any(table is not None and bool(_moving(table).any()) for table in tables)

    def room_for_rounding(self, key: Key) -> float:
        """How far the value may lie from the reference's, given how far rounding moves eager's on average.

        It is zero if chance explains eager's distance, or if the reference computes something else.
        """
        theirs, exact = self.eager.get(key), self.reference.get(key)
        if theirs is None or exact is None or theirs.shape[1] != exact.shape[1]:
            return 0.0
        bias = (theirs.mean(0) - exact.mean(0)).square().mean().sqrt()
        chance = (theirs.var(0) / len(theirs) + exact.var(0) / len(exact)).mean().sqrt()
        return _BIASES * float(bias) if _T_BIAS * chance < bias < 0.5 * exact.square().mean().sqrt() else 0.0

    def _agrees_with_reference(self, key: Key, ours: torch.Tensor, rounding: torch.Tensor) -> bool:
        exact, room = self.reference.get(key), self.room_for_rounding(key)
        return exact is not None and room > 0 and _skew(ours, exact, rounding + room) is None

    def _pairs(self) -> dict[Key, tuple[torch.Tensor, torch.Tensor]]:
        both = ((key, self.compiled.get(key), eager) for key, eager in self.eager.items() if self.varies(key))
        found = {key: (a, b) for key, a, b in both if a is not None and b is not None and a.shape[1] == b.shape[1]}
        return dict(sorted(found.items(), key=lambda item: item[0].check != "numerics"))

    def faults(self, rtol: float, comparable: bool) -> Iterator[Difference]:
        """`comparable`: every pass starts from the same state, so that distributions must agree."""
        pairs = self._pairs()
        elements = sum(ours.shape[1] for ours, _ in pairs.values())
        enough = math.log(max(elements, 1) / _CHANCE)
        merged = dict(_merged(pairs))
        for key, (ours, theirs) in pairs.items():
            rounding = 4 * max(rtol, 1e-4) * (theirs.mean(0).abs() + sketch.scale_of(theirs.flatten())) + 1e-6
            frozen = (_surprise_of_constant(ours, theirs) > enough) & (theirs.std(0) > rounding)
            thawed = (_surprise_of_constant(theirs, ours) > enough) & (ours.std(0) > rounding)
            if frozen.any():
                yield Difference(place=key.place(), kind="partly_frozen" if _moving(ours).any() else "frozen")
            elif key in merged:
                yield Difference(place=key.place(), kind="merged", partner=merged[key].place())
            elif thawed.any():
                yield Difference(place=key.place(), kind="thawed")
            elif comparable and (skew := _skew(ours, theirs, rounding)):
                if self._agrees_with_reference(key, ours, rounding):
                    continue
                kind, compiled, eager = skew
                statistic = Statistic(compiled=float(compiled.mean()), eager=float(eager.mean()))
                yield Difference(place=key.place(), kind=kind, statistic=statistic)


def _skew(
    ours: torch.Tensor, theirs: torch.Tensor, rounding: torch.Tensor
) -> tuple[DifferenceKind, torch.Tensor, torch.Tensor] | None:
    """The first statistic in which the builds differ, with its samples from each."""
    shifts = _t(ours, theirs, rounding)
    if float(shifts.max()) > _T_ELEMENT:
        worst = int(shifts.argmax())
        return "element_mean", ours[:, worst], theirs[:, worst]
    if float(_t(ours.mean(1), theirs.mean(1), rounding.mean())) > _T_POOLED:
        return "mean", ours, theirs
    center = torch.cat([ours, theirs]).mean(0)
    a, b = ((draws - center).square().mean(1).sqrt() for draws in (ours, theirs))
    return ("spread", a, b) if float(_t(a, b, rounding.mean() + 0.02 * b.mean())) > _T_POOLED else None


def _merged(pairs: dict[Key, tuple[torch.Tensor, torch.Tensor]]) -> Iterator[tuple[Key, Key]]:
    """Values whose elements move in lockstep with another's when compiled and not in eager, each with that other."""
    owners: list[Key] = []
    columns: list[tuple[torch.Tensor, torch.Tensor]] = []
    for key, (ours, theirs) in pairs.items():
        usable = _well_mixed(ours) & _well_mixed(theirs)
        if len(owners) < _MAX_PAIRED and usable.any():
            owners += [key] * int(usable.sum())
            columns.append((_standardized(ours[:, usable]), _standardized(theirs[:, usable])))
    if not columns:
        return
    a, b = (torch.cat(side, 1).float() for side in zip(*columns, strict=True))
    together, apart = (a.T @ a).abs(), (b.T @ b).abs()
    twins, eager_twins = (together > 0.999) & (apart < 0.8), (apart > 0.999) & (together < 0.8)
    for key in dict.fromkeys(owners):
        rows = torch.tensor([owner == key for owner in owners])
        # Chance makes twins in both builds alike.
        if twins[rows].any(1).float().mean() - eager_twins[rows].any(1).float().mean() >= 0.25:
            yield key, owners[int(twins[rows].any(0).nonzero()[-1])]
