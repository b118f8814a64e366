"""Putting back, in place, what a pass mutates, so that every pass does the same work at the same addresses."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from compile_gate.measure.internals import modules, tensors
from compile_gate.measure.workload import trees
from compile_gate.measure.workload.containers import MUTABLE, Contents, Queues
from compile_gate.measure.workload.holdings import Holdings
from compile_gate.records.errors import GateError

# Past this, the weights of a workload without gradients are only fingerprinted: a copy may not fit anywhere.
_COPY_LIMIT_BYTES = 4 * 2**30
_ON_DEVICE_LIMIT_BYTES = 2**30
_MAX_DEPTH = 8


def _bytes_of(part: torch.Tensor) -> torch.Tensor:
    return part.contiguous().view(-1).view(torch.uint8) if part.numel() else part.new_empty(0, dtype=torch.uint8)


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    pairs = zip(tensors.dense_parts(a).values(), tensors.dense_parts(b.to(a.device)).values(), strict=True)
    return all(torch.equal(_bytes_of(ours), _bytes_of(theirs)) for ours, theirs in pairs)


def fingerprint(tensor: torch.Tensor) -> str:
    """From a sample of its values. It is the same for a tensor that was widened for the reference."""
    sums = []
    for part in (part for part in tensors.dense_parts(tensor).values() if not part.is_meta):
        sample = part.reshape(-1)[:: max(1, part.numel() // 4096)].cpu()
        sums.append((torch.view_as_real(sample) if sample.is_complex() else sample).double().nan_to_num().sum().item())
    return repr(sums)


def stored_arrays(leaf: object) -> dict[str, Any]:
    """The plain tensors or the array in which a leaf keeps its data, by the path to each."""
    if isinstance(leaf, torch.Tensor):
        return {path: part for path, part in tensors.stored_parts(leaf).items() if not part.is_meta}
    return {"": leaf} if isinstance(leaf, np.ndarray) else {}


class _Values:
    """The contents of one tensor or array."""

    def __init__(self, leaf: torch.Tensor | np.ndarray[Any, Any], to_host: bool) -> None:
        self.leaf = leaf
        self.saved: Any = (
            leaf.copy()
            if isinstance(leaf, np.ndarray)
            else leaf.detach().to("cpu" if to_host else leaf.device, copy=True)
        )

    def changed(self) -> bool:
        if isinstance(self.leaf, np.ndarray):
            return bool(self.leaf.tobytes() != self.saved.tobytes())
        return not identical(self.leaf.detach(), self.saved)

    def restore(self) -> None:
        if isinstance(self.leaf, np.ndarray):
            np.copyto(self.leaf, self.saved)
        elif self.leaf.shape != self.saved.shape or self.leaf.dtype != self.saved.dtype:
            self.leaf.data = self.saved.to(self.leaf.device, copy=True)
        else:
            with torch.inference_mode():  # the one mode in which every kind of tensor may be written
                self.leaf.copy_(self.saved)


class _Loadable:
    """An object whose state is plain numbers, such as a scheduler."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.saved = copy.deepcopy(holder.state_dict())

    def changed(self) -> bool:
        return repr(self.holder.state_dict()) != repr(self.saved)

    def restore(self) -> None:
        self.holder.load_state_dict(copy.deepcopy(self.saved))


class _Module:
    """A module's mode and hooks. If its tensors change, also its attributes, which may be a cache's position."""

    def __init__(self, module: nn.Module, values: dict[int, _Values]) -> None:
        self.module, self.training = module, module.training
        self.tensors = modules.own_tensors(module)
        parts = (part for tensor in self.tensors.values() for part in stored_arrays(tensor).values())
        self.values = [values[id(part)] for part in parts if id(part) in values]
        self.hooks = [Contents(table) for table in modules.hook_tables(module)]
        self.slots = [Contents(table) for table in modules.attribute_tables(module)]
        self.stateful = False

    def changed(self) -> bool:
        if any(slots.changed() for slots in self.slots):
            now = modules.own_tensors(self.module)
            rebound = any(now.get(name) is not tensor for name, tensor in self.tensors.items())
            self.stateful = self.stateful or rebound or any(values.changed() for values in self.values)
        return self.stateful or self.module.training != self.training or any(hooks.changed() for hooks in self.hooks)

    def restore(self) -> None:
        self.module.training = self.training
        for slots in (*self.hooks, *(self.slots if self.stateful else ())):
            if slots.changed():
                slots.restore()


class _Groups:
    """An optimizer's rates, which a scheduler moves. Its flags are left alone: compiling sets some."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.saved = [
            (group, {key: value for key, value in group.items() if isinstance(value, (float, tuple))})
            for group in optimizer.param_groups
        ]

    def changed(self) -> bool:
        return any(group[key] is not value for group, rates in self.saved for key, value in rates.items())

    def restore(self) -> None:
        for group, rates in self.saved:
            group.update(rates)


def _containers(value: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    atoms = (torch.Tensor, np.ndarray, nn.Module, torch.optim.Optimizer, *trees.NUMBERS, *trees.WORDS, *trees.CODE)
    if id(value) in seen or depth > _MAX_DEPTH or isinstance(value, atoms):
        return
    seen.add(id(value))
    if isinstance(value, MUTABLE):
        yield value
    children = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple, deque)) else ()
    for child in (*children, *([vars(value)] if hasattr(value, "__dict__") else ())):
        yield from _containers(child, seen, depth + 1)


_Part = _Values | Contents | _Loadable | _Module | _Groups


class Restorer:
    """Remembers the start. `learn` finds what passes change, so that `restore` has only that to do."""

    def __init__(self, holdings: Holdings, grad: bool) -> None:
        self._holdings = holdings
        self._queues = Queues(holdings.roots)
        leaves = self._leaves()
        total = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray) or leaf.layout == torch.strided)
        self._to_host = total > _ON_DEVICE_LIMIT_BYTES
        frozen = total > _COPY_LIMIT_BYTES and not grad
        parameters = (leaf for leaf in holdings.state_leaves().values() if frozen and isinstance(leaf, nn.Parameter))
        self._watched = [(part, fingerprint(part)) for leaf in parameters for part in stored_arrays(leaf).values()]
        skip = {id(leaf) for leaf, _ in self._watched}
        self._values = {id(leaf): _Values(leaf, self._to_host) for leaf in leaves if id(leaf) not in skip}
        self._clean: list[_Part] = [*self._values.values()]
        self._dirty: list[_Part] = []
        self._late: set[int] = set()
        seen: set[int] = set()
        for holder in holdings.state.values():
            if isinstance(holder, nn.Module):
                self._clean += [_Module(module, self._values) for module in holder.modules()]
            elif isinstance(holder, torch.optim.Optimizer):
                self._clean.append(_Groups(holder))
            elif hasattr(holder, "load_state_dict") and not any(trees.tensors(holder.state_dict())):
                self._clean.append(_Loadable(holder))
            else:
                self._clean += map(Contents, _containers(holder, seen))
        for inputs in holdings.inputs:
            self._clean += [Contents(each) for value in inputs.values() for each in _containers(value, seen)]

    def _leaves(self) -> list[Any]:
        inputs = (self._holdings.input_leaves(index) for index in range(len(self._holdings.inputs)))
        found = (leaf for named in (self._holdings.state_leaves(), *inputs) for leaf in named.values())
        return list({id(part): part for leaf in found for part in stored_arrays(leaf).values()}.values())

    def initial(self, leaf: object) -> Any:
        """What a tensor or array held at the start, if that was kept."""
        return self._values[id(leaf)].saved if id(leaf) in self._values else None

    def untouched(self, leaf: object) -> bool:
        if id(leaf) in self._values:
            return not self._values[id(leaf)].changed()
        return any(leaf is watched for watched, _ in self._watched)

    def learn(self) -> bool:
        """Look at what the last pass changed. Returns whether a queue was found that no earlier pass showed."""
        if any(fingerprint(leaf) != before for leaf, before in self._watched):
            raise GateError("The calls change parameters that are too large to copy and restore. Set `grad=True`.")
        changed = [part.changed() for part in self._clean]
        self._dirty += [part for part, dirty in zip(self._clean, changed, strict=True) if dirty]
        self._clean = [part for part, dirty in zip(self._clean, changed, strict=True) if not dirty]
        # An optimizer makes its state on the first step. Dropping it would recompile, and would break a captured
        # graph, so later passes start from what the first one left in it.
        for holder in self._holdings.state.values():
            if isinstance(holder, torch.optim.Optimizer):
                for _, tensor in trees.tensors(list(holder.state.values())):
                    known = all(id(part) in self._values for part in stored_arrays(tensor).values())
                    if not known and id(tensor) not in self._late:
                        self._late.add(id(tensor))
                        self._dirty += [_Values(part, self._to_host) for part in stored_arrays(tensor).values()]
        return self._queues.learn()

    def drop_new_optimizer_state(self) -> None:
        for holder in self._holdings.state.values():
            if isinstance(holder, torch.optim.Optimizer):
                for key, entry in list(holder.state.items()):
                    if any(id(tensor) in self._late for _, tensor in trees.tensors(entry)):
                        del holder.state[key]

    def restore(self) -> bool:
        """Returns whether that may have given the device work."""
        self._queues.restore()
        for part in self._dirty:
            part.restore()
        return bool(self._dirty)
