"""Records and compares the values of one call, in far less detail than a pass of the declared calls gets.

That is enough to pick the variations that then get the full comparison, in fresh builds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from compile_gate.schema.protocol import Tolerance
from compile_gate.schema.values import Comparison, Difference, rtol_of
from compile_gate.torch_compat import tensors
from compile_gate.worker.values import calls, closeness, state
from compile_gate.worker.values.keys import END, Key
from compile_gate.worker.values.recording import Leaf, TensorSummary, same, to_leaves
from compile_gate.worker.values.store import ValueFile
from compile_gate.worker.workload import trees
from compile_gate.worker.workload.driver import Driver

# Comparing a value takes about a millisecond, whatever its size. So only some are compared, evenly spaced: a fault
# usually shows in at least one of them.
_MAX_VALUES = 16  # for each of outputs, gradients and state
_MAX_NUMBERS = 2**14  # for each value. Of a larger one, only sums over blocks are kept.


@dataclass(frozen=True)
class CallValues:
    """The recorded values of one call, and the least precise dtype that it computes in."""

    leaves: dict[Key, Leaf]
    coarsest_dtype: str


def _evenly_spaced(values: dict[str, Any]) -> dict[str, Any]:
    """Return at most `_MAX_VALUES` of the values, evenly spread from the first to the last."""
    paths = list(values)
    if len(paths) > _MAX_VALUES:
        paths = [paths[step * (len(paths) - 1) // (_MAX_VALUES - 1)] for step in range(_MAX_VALUES)]
    return {path: values[path] for path in paths}


def _summarize_gradient(store: ValueFile, gradient: torch.Tensor) -> dict[str, TensorSummary]:
    return {step: store.condense(part, _MAX_NUMBERS) for step, part in tensors.dense_parts(gradient).items()}


def _recorded(store: ValueFile, check: str, index: int, values: dict[str, Any]) -> dict[Key, Leaf]:
    """Store some of the values for one check, and return those that can be compared."""
    leaves: dict[Key, Leaf] = {}
    with tensors.unobserved():
        for path, value in _evenly_spaced(values).items():
            leaves.update(to_leaves(Key(check, index, path), value, store, _MAX_NUMBERS))
    return {key: leaf for key, leaf in leaves.items() if not leaf.opaque}


def _written_tensors(driver: Driver, declared: Driver, index: int, *, with_weights: bool) -> dict[str, Any]:
    """Return the state and the inputs that the declared calls are known to write to.

    Weights count only `with_weights`, because an optimizer can turn rounding noise in a gradient into a whole step.
    """
    restored = declared.restorer.restored_ids()
    if not restored:
        return {}
    weights = set() if with_weights else declared.workload_tensors.weight_ids()
    now = state.current_state(driver, END)
    written = {key.path: leaf for key, leaf in now.items() if id(leaf) in restored and id(leaf) not in weights}
    inputs = state.current_state(driver, index)
    for key, leaf in state.current_state(declared, index).items():
        if id(leaf) in restored and key in inputs:
            written[key.path] = inputs[key]
    return written


def record_call(driver: Driver, declared: Driver, index: int, store: ValueFile) -> dict[Key, Leaf]:
    """Make one call of `driver`, which varies a call of `declared`, and return its outputs, gradients and state."""
    call = calls.WatchedCall(
        driver, index, _evenly_spaced(calls.leaves_of(driver, index)), partial(_summarize_gradient, store)
    )
    output = call.forward()
    outputs = dict(trees.leaves(calls.picked(driver.workload, output), "output"))
    leaves = _recorded(store, "numerics", index, outputs)
    gradients, _ = call.backward(output)
    named = {f"{path}.grad": gradient for path, gradient in gradients.items() if path in call.leaves}
    leaves |= _recorded(store, "gradients", index, named)
    has_nothing_else = all(leaf.blank for leaf in leaves.values())
    written = _written_tensors(driver, declared, index, with_weights=has_nothing_else)
    return leaves | _recorded(store, "state", index, written)


def _differences(
    got: CallValues, want: CallValues, tolerances: dict[str, Tolerance], coarsest_dtype: str, device: torch.device
) -> Iterator[Difference]:
    noise = closeness.noise_among(leaf for key, leaf in want.leaves.items() if key.check == "gradients")
    for key in want.leaves | got.leaves:
        ours, theirs = got.leaves.get(key), want.leaves.get(key)
        if key.check not in tolerances or same(ours, theirs):
            continue
        if ours is None or theirs is None:
            if key.check == "numerics":
                yield Difference(place=key.place(), kind="form")
        elif ours.form != theirs.form:
            yield Difference(place=key.place(), kind="form")
        else:
            least_atol = noise * rtol_of(coarsest_dtype) if key.check == "gradients" else 0.0
            elements = closeness.wrong_elements(
                ours,
                theirs,
                tolerances[key.check],
                device,
                coarsest_rtol=rtol_of(coarsest_dtype),
                least_atol=least_atol,
            )
            if elements:
                yield Difference(place=key.place(), kind="elements", elements=elements)


def compare(got: CallValues, want: CallValues, tolerances: dict[str, Tolerance], device: torch.device) -> Comparison:
    """Return the values that are beyond their tolerance, for the checks that `tolerances` names."""
    coarsest_dtype = max(got.coarsest_dtype, want.coarsest_dtype, key=rtol_of)
    with tensors.unobserved():
        differences = tuple(_differences(got, want, tolerances, coarsest_dtype, device))
    return Comparison(differences=differences, coarsest_dtype=coarsest_dtype)
