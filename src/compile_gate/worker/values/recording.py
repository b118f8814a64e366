"""The index of a build's values: what each is, and where its numbers lie."""

import dataclasses
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from compile_gate.schema.values import SlopeTrial, VerifyFailure
from compile_gate.schema.variants import Variant
from compile_gate.torch_compat import tensors
from compile_gate.worker.values import sketch
from compile_gate.worker.values.effects import Effects
from compile_gate.worker.values.keys import Key
from compile_gate.worker.values.layout import Layout
from compile_gate.worker.values.sketch import Traits
from compile_gate.worker.workload import trees


@dataclass(frozen=True, slots=True)
class Stored:
    """`count` numbers in a file: a tensor's elements if `block` is 1, and otherwise its sketch."""

    file: str
    offset: int
    dtype: torch.dtype
    count: int
    block: int
    columns: int  # how many numbers stand for each block


@dataclass(frozen=True, slots=True)
class Leaf:
    """One value. `label` is its dtype, or all of it if it is not a number."""

    label: str
    shape: tuple[int, ...] | None = None
    digest: str = ""
    stored: Stored | None = None
    traits: Traits = field(default_factory=Traits)
    sample: torch.Tensor | None = None  # while random values are drawn, in place of `stored`
    trained: bool = False
    opaque: bool = False
    blank: bool = False  # None, or something empty: its being equal in both builds proves nothing

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def form(self) -> str:
        """All that can be said of it without its numbers."""
        return f"{self.label}{list(self.shape or ()) or ''}"


@dataclass(frozen=True)
class TensorSummary:
    """What is kept of a gradient that arrives during a call, which may free it before it returns."""

    numbers: torch.Tensor
    dtype: torch.dtype
    shape: tuple[int, ...]
    block: int = 1
    traits: Traits = field(default_factory=Traits)

    def __add__(self, other: "TensorSummary") -> "TensorSummary":
        numbers = sketch.added(self.numbers, other.numbers) if self.block > 1 else self.numbers + other.numbers
        return dataclasses.replace(self, numbers=numbers, traits=self.traits + other.traits)


class TensorStore(Protocol):
    """Decides what is kept of each tensor. `limit` is the most numbers to keep."""

    def condense(self, tensor: torch.Tensor, limit: int) -> TensorSummary: ...
    def keep(self, value: torch.Tensor | TensorSummary, limit: int) -> Leaf: ...


@dataclass
class Recording:
    """All values of one build. Of the state, `passes` holds only what changed, and `initial` what that was before."""

    passes: list[dict[Key, Leaf]] = field(default_factory=list)
    initial: dict[Key, Leaf] = field(default_factory=dict)
    watched: set[Key] = field(default_factory=set)  # all of the state, changed or not
    weights: set[Key] = field(default_factory=set)  # the parameters and the optimizers' state
    nans_at_start: dict[Key, int] = field(default_factory=dict)  # in weights
    start: dict[Key, str] = field(default_factory=dict)  # the digest of each tensor before the first call
    unseen_gradients: set[int] = field(default_factory=set)  # calls that ran a graph captured by hand
    has_given_gradients: bool = False
    outputs_picked: bool = False
    unlisted_state: list[str] = field(default_factory=list)
    coarsest_dtype: str = "float64"
    tf32: bool = False  # float32 matrix products may round to fewer bits
    widened_to: str = ""  # for the reference
    refutations: list[VerifyFailure] = field(default_factory=list)
    layouts: list[dict[Key, Layout]] = field(default_factory=list)  # for each pass
    effects: Effects = field(default_factory=Effects)
    slopes: dict[tuple[Key, ...], list[SlopeTrial]] = field(default_factory=dict)  # for each group of gradients

    @cached_property
    def calls(self) -> set[int]:
        return {key.call for each in self.passes for key in each}

    @cached_property
    def trains(self) -> list[bool]:
        """For each pass, whether it changed a trained weight."""
        return [any(key.check == "state" and leaf.trained for key, leaf in each.items()) for each in self.passes]

    @property
    def repeats(self) -> bool:
        """Whether every pass gave the same values, bit for bit."""
        first = self.passes[0] if self.passes else {}
        return all(each.keys() == first.keys() and all(same(each[k], first[k]) for k in first) for each in self.passes)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _parts(value: Any) -> dict[str, torch.Tensor | TensorSummary]:
    if isinstance(value, dict):  # a gradient whose parts were condensed as it arrived
        return value
    if not isinstance(value, torch.Tensor):
        shareable = isinstance(value, np.ndarray) and value.flags.writeable and value.flags.c_contiguous
        value = torch.from_numpy(value if shareable else np.array(value))
    return dict(tensors.dense_parts(value))


def to_leaves(key: Key, value: Any, keeper: TensorStore, limit: int) -> Iterator[tuple[Key, Leaf]]:
    """One leaf; or, for a tensor that is made of several, one for each part."""
    if isinstance(value, trees.Opaque):
        yield key, Leaf(value.type_name, opaque=True)
        return
    if isinstance(value, trees.WORDS) or (isinstance(value, int) and abs(value) >= 2**63):
        yield key, Leaf(repr(value), blank=value is None or value is trees.EMPTY)
        return
    try:
        kept = {step: (part.dtype, keeper.keep(part, limit)) for step, part in _parts(value).items()}
    except (TypeError, NotImplementedError):
        yield key, Leaf(type(value).__name__, opaque=True)
        return
    trained = isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
    for step, (dtype, leaf) in kept.items():
        label = dtype_name(dtype)
        if isinstance(value, (np.ndarray, np.generic)):
            label = f"numpy {label}"
        elif isinstance(value, trees.NUMBERS):
            label = f"Python {type(value).__name__}"
        yield (
            key._replace(path=key.path + step),
            dataclasses.replace(leaf, label=label, trained=trained, blank=not leaf.size),
        )


def same(a: Leaf | None, b: Leaf | None) -> bool:
    return a is not None and b is not None and (a.label, a.digest) == (b.label, b.digest)


def file_of(folder: Path, variant: Variant, kind: str = "values") -> Path:
    return folder / f"{variant.label}.{kind}"


def save(value: object, path: Path) -> None:
    """In one step, so that a worker which dies here does not spoil an earlier recording of the variant."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        pickle.dump(value, file)
    partial.replace(path)


def load(path: Path) -> Any:
    """What a worker of this run saved in the run's private folder, or None."""
    return pickle.loads(path.read_bytes()) if path.exists() else None
