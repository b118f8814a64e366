"""A build's values on the host, in the form in which another process compares them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from compile_gate.measure.internals import tensors
from compile_gate.measure.workload import trees
from compile_gate.measure.workload.restore import identical
from compile_gate.records.values import Place, Refutation
from compile_gate.records.variants import Variant

END = -1  # in place of a call's index: after the last call
Reducer = Callable[[torch.Tensor], torch.Tensor]


class Key(NamedTuple):
    check: str
    call: int
    path: str

    def place(self, pass_index: int = 0) -> Place:
        call = None if self.call == END else self.call
        return Place(check=self.check, path=self.path, call=call, pass_index=pass_index)


@dataclass(frozen=True)
class Leaf:
    """One value. `label` is its dtype, or all of it if it is not a number."""

    label: str
    values: torch.Tensor | None = None
    trained: bool = False
    opaque: bool = False
    blank: bool = False  # None, or something empty: its being equal in both builds proves nothing

    @property
    def shape(self) -> list[int] | None:
        return None if self.values is None else list(self.values.shape)

    @property
    def form(self) -> str:
        """All that can be said of it without its numbers."""
        return f"{self.label}{self.shape or ''}"


@dataclass
class Recording:
    """All values of one build. Of the state, `passes` holds only what changed, and `initial` what that was before."""

    passes: list[dict[Key, Leaf]] = field(default_factory=list)
    initial: dict[Key, Leaf] = field(default_factory=dict)
    watched: set[Key] = field(default_factory=set)  # all of the state, changed or not
    weights: set[Key] = field(default_factory=set)  # the parameters and the optimizers' state
    nans_at_start: dict[Key, int] = field(default_factory=dict)  # in weights
    start: dict[Key, str] = field(default_factory=dict)  # a fingerprint of each tensor before the first call
    unseen_gradients: set[int] = field(default_factory=set)  # calls that ran a graph captured by hand
    has_given_gradients: bool = False
    outputs_picked: bool = False
    unlisted_state: list[str] = field(default_factory=list)
    coarsest_dtype: str = "float64"
    refutations: list[Refutation] = field(default_factory=list)

    @cached_property
    def calls(self) -> set[int]:
        return {key.call for each in self.passes for key in each}

    @cached_property
    def trains(self) -> list[bool]:
        """For each pass, whether it changed a trained weight."""
        return [any(key.check == "state" and leaf.trained for key, leaf in each.items()) for each in self.passes]


def _of_numbers(value: Any, label: str, tensor: torch.Tensor, reduce: Reducer | None) -> Leaf:
    trained = isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
    values = (reduce(tensor) if reduce else tensor).to("cpu", copy=True)
    return Leaf(label, values, trained=trained, blank=not tensor.numel())


def to_leaves(key: Key, value: Any, reduce: Reducer | None = None) -> Iterator[tuple[Key, Leaf]]:
    """One leaf; or, for a tensor that is made of several, one for each part."""
    if isinstance(value, trees.Opaque):
        yield key, Leaf(value.type_name, opaque=True)
    elif isinstance(value, trees.WORDS) or (isinstance(value, int) and abs(value) >= 2**63):
        yield key, Leaf(repr(value), blank=value is None or value is trees.EMPTY)
    else:
        try:
            tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
            for step, part in tensors.dense_parts(tensor).items():
                label = str(part.dtype).removeprefix("torch.")
                if isinstance(value, (np.ndarray, np.generic)):
                    label = f"numpy {label}"
                elif tensor is not value:
                    label = f"Python {type(value).__name__}"
                yield key._replace(path=key.path + step), _of_numbers(value, label, part, reduce)
        except (TypeError, NotImplementedError):
            yield key, Leaf(type(value).__name__, opaque=True)


def same(a: Leaf | None, b: Leaf | None) -> bool:
    if a is None or b is None or a.label != b.label:
        return False
    return a.values is b.values or (a.values is not None and b.values is not None and identical(a.values, b.values))


def file_of(folder: Path, variant: Variant, kind: str = "values") -> Path:
    return folder / f"{variant.label}.{kind}"


def load(path: Path) -> Any:
    """What a worker of this run saved in the run's private folder, or None."""
    return torch.load(path, weights_only=False, mmap=True) if path.exists() else None
