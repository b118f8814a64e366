"""The index of a build's recorded values: what each value is, and where its numbers are stored."""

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
    """The location of `count` numbers in a file: a tensor's elements if `block` is 1, and otherwise its sketch."""

    file: str
    offset: int
    dtype: torch.dtype
    count: int
    block: int
    columns: int  # how many numbers stand for each block


@dataclass(frozen=True, slots=True)
class Leaf:
    """One recorded value. `label` is its dtype, or its `repr` if it is not numeric, or its type if it is opaque."""

    label: str
    shape: tuple[int, ...] | None = None
    digest: str = ""
    stored: Stored | None = None
    traits: Traits = field(default_factory=Traits)
    sample: torch.Tensor | None = None  # replaces `stored` in passes that sample random values
    trained: bool = False
    opaque: bool = False
    blank: bool = False  # None or empty, so its being equal in both builds proves nothing

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def form(self) -> str:
        """The label and the shape, such as `float32[4, 8]`."""
        if not self.shape:
            return self.label
        return f"{self.label}{list(self.shape)}"


@dataclass(frozen=True)
class TensorSummary:
    """A copy, sketch or sample of a gradient, taken on arrival because the call may free it before returning."""

    numbers: torch.Tensor
    dtype: torch.dtype
    shape: tuple[int, ...]
    block: int = 1
    traits: Traits = field(default_factory=Traits)

    def __add__(self, other: "TensorSummary") -> "TensorSummary":
        traits = self.traits + other.traits
        if self.block > 1:
            return dataclasses.replace(self, numbers=sketch.added(self.numbers, other.numbers), traits=traits)
        return dataclasses.replace(self, numbers=self.numbers + other.numbers, traits=traits)


class TensorStore(Protocol):
    """Decides what is kept of each tensor. `limit` is the most numbers to keep."""

    def condense(self, tensor: torch.Tensor, limit: int) -> TensorSummary: ...
    def keep(self, value: torch.Tensor | TensorSummary, limit: int) -> Leaf: ...


@dataclass
class Recording:
    """All recorded values of one build.

    For the state, `passes` holds only what changed, and `initial` holds what those values were before.
    """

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
    widened_to: str = ""  # the dtype that a reference computed in
    refutations: list[VerifyFailure] = field(default_factory=list)
    layouts: list[dict[Key, Layout]] = field(default_factory=list)  # for each pass
    effects: Effects = field(default_factory=Effects)
    slopes: dict[tuple[Key, ...], list[SlopeTrial]] = field(default_factory=dict)  # for each group of gradients

    @cached_property
    def calls(self) -> set[int]:
        """The indices of the calls that have recorded values."""
        return {key.call for values in self.passes for key in values}

    @cached_property
    def trains(self) -> list[bool]:
        """Whether each pass changed a trained weight."""
        return [any(key.check == "state" and leaf.trained for key, leaf in values.items()) for values in self.passes]

    @property
    def repeats(self) -> bool:
        """Whether every pass gave the same values, bit for bit."""
        first = self.passes[0] if self.passes else {}
        for values in self.passes:
            if values.keys() != first.keys():
                return False
            if not all(same(values[key], first[key]) for key in first):
                return False
        return True


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _parts(value: Any) -> dict[str, torch.Tensor | TensorSummary]:
    """Return the dense tensors or summaries that make up a value, by path suffix."""
    if isinstance(value, dict):  # a gradient whose parts were summarized as it arrived
        return value
    if not isinstance(value, torch.Tensor):
        shareable = isinstance(value, np.ndarray) and value.flags.writeable and value.flags.c_contiguous
        value = torch.from_numpy(value if shareable else np.array(value))
    return dict(tensors.dense_parts(value))


def to_leaves(key: Key, value: Any, tensor_store: TensorStore, limit: int) -> Iterator[tuple[Key, Leaf]]:
    """Store a value with `tensor_store` and yield its leaf, or one leaf for each part of a tensor made of several."""
    if isinstance(value, trees.Opaque):
        yield key, Leaf(value.type_name, opaque=True)
        return
    if isinstance(value, trees.WORDS) or (isinstance(value, int) and abs(value) >= 2**63):
        yield key, Leaf(repr(value), blank=value is None or value is trees.EMPTY)
        return
    try:
        kept = {step: (part.dtype, tensor_store.keep(part, limit)) for step, part in _parts(value).items()}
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
    """Whether both values exist and are equal, bit for bit."""
    return a is not None and b is not None and (a.label, a.digest) == (b.label, b.digest)


def file_of(folder: Path, variant: Variant, kind: str = "values") -> Path:
    return folder / f"{variant.label}.{kind}"


def save(value: object, path: Path) -> None:
    """Pickle a value atomically, so that a worker that dies here does not corrupt an earlier recording."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        pickle.dump(value, file)
    partial.replace(path)


def load(path: Path) -> Any:
    """Return what a worker of this run saved in the run's private folder, or None if there is no such file."""
    if not path.exists():
        return None
    return pickle.loads(path.read_bytes())
