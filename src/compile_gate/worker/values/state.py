"""Watches a workload's state and inputs, to find what the calls change."""

from typing import Any

import numpy as np
import torch

from compile_gate.torch_compat import tensors
from compile_gate.worker.values.keys import END, Key
from compile_gate.worker.workload import chunks, trees
from compile_gate.worker.workload.driver import Driver
from compile_gate.worker.workload.restore import stored_arrays

_MAX_UNLISTED = 5
_ABSENT = object()


def current_state(driver: Driver, index: int) -> dict[Key, Any]:
    """Return the state if `index` is `END`, and otherwise the inputs of that call.

    A tensor that is made of several is returned as its parts.
    """
    workload_tensors = driver.workload_tensors
    leaves = workload_tensors.state_leaves() if index == END else workload_tensors.input_leaves(index)
    found = {}
    for path, leaf in leaves.items():
        if isinstance(leaf, trees.Opaque):
            continue
        parts = stored_arrays(leaf)
        if not parts:  # a plain value, such as a number
            parts = {"": leaf}
        for step, part in parts.items():
            found[Key("state", index, path + step)] = part
    return found


def _all_state(driver: Driver) -> dict[Key, Any]:
    """Return the state, and the inputs of every call."""
    found = current_state(driver, END)
    for index in range(len(driver.calls)):
        found |= current_state(driver, index)
    return found


def start_digests(driver: Driver) -> dict[Key, str]:
    """Return the digest of each tensor's initial value, which shows whether two builds began from the same tensors."""
    starts = {key: driver.restorer.start_of(leaf) for key, leaf in _all_state(driver).items()}
    return {key: start.digest for key, start in starts.items() if start}


class StateWatch:
    """Finds the state and inputs that have changed since it was created."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.before = _all_state(driver)
        listed = {id(leaf) for leaf in driver.workload_tensors.state_leaves().values()}
        others = {
            path: tensor for path, tensor in driver.workload_tensors.weights().items() if id(tensor) not in listed
        }
        self._unlisted = {path: (tensor, tensors.writes_to(tensor)) for path, tensor in others.items()}

    def _is_unchanged(self, now: Any, before: Any) -> bool:
        if not isinstance(now, (torch.Tensor, np.ndarray)):
            return type(now) is type(before) and bool(now == before)
        start = self._driver.restorer.start_of(now)
        return now is before and start is not None and not start.changed()

    def changed(self, index: int) -> dict[Key, Any]:
        """Return the changed inputs of call `index`, or the changed state if `index` is `END`."""
        now = current_state(self._driver, index)
        return {key: leaf for key, leaf in now.items() if not self._is_unchanged(leaf, self.before.get(key, _ABSENT))}

    def initial(self, keys: list[Key]) -> dict[Key, Any]:
        """Return the initial values of these keys, where they are known."""
        known = {}
        for key in keys:
            if key not in self.before:
                continue
            start = self._driver.restorer.start_of(self.before[key])
            if start is None:
                known[key] = self.before[key]
            elif start.saved is not None:
                known[key] = start.saved
        return known

    def weights(self) -> dict[Key, torch.Tensor]:
        """Return the parameters and the optimizers' state."""
        ids = self._driver.workload_tensors.weight_ids()
        found = {}
        for path, leaf in self._driver.workload_tensors.state_leaves().items():
            if id(leaf) in ids:
                for step, part in stored_arrays(leaf).items():
                    found[Key("state", END, path + step)] = part
        return found

    def nans_in_weights(self) -> dict[Key, int]:
        counts = {}
        for key, weight in self.weights().items():
            if not weight.is_floating_point():
                continue
            parts = tensors.dense_parts(weight).values()
            weight_chunks = (chunk for part in parts for chunk in chunks.flat_chunks(part))
            counts[key] = int(sum((chunk != chunk).count_nonzero() for chunk in weight_chunks))
        return {key: count for key, count in counts.items() if count}

    def unlisted_changes(self) -> list[str]:
        """Return the paths of a few reachable tensors that were written, although they are not part of the state."""
        written = [path for path, (tensor, writes) in self._unlisted.items() if tensors.writes_to(tensor) != writes]
        return written[:_MAX_UNLISTED]
