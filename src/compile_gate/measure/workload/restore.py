"""Putting back, in place, what a pass mutates, so that every pass does the same work at the same addresses."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from compile_gate.measure.internals import modules
from compile_gate.measure.workload import trees
from compile_gate.measure.workload.holdings import Holdings
from compile_gate.records.errors import GateError

# Past this, the weights of a workload without gradients are only fingerprinted: a copy may not fit anywhere.
_COPY_LIMIT_BYTES = 4 * 2**30
_ON_DEVICE_LIMIT_BYTES = 2**30
_MAX_DEPTH = 8


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    a, b = (each.to_dense() if each.layout != torch.strided else each for each in (a, b.to(a.device)))
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def fingerprint(tensor: torch.Tensor) -> str:
    flat = (tensor.to_dense() if tensor.layout != torch.strided else tensor).detach().reshape(-1)
    sample = flat[:: max(1, flat.numel() // 4096)].cpu()
    return repr((torch.view_as_real(sample) if sample.is_complex() else sample).double().nan_to_num().sum().item())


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


class _Slots:
    """What one dict or list refers to."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.saved: Any = dict(container) if isinstance(container, dict) else list(container)

    def changed(self) -> bool:
        now, then = self.container, self.saved
        if isinstance(then, dict):
            return now.keys() != then.keys() or any(now[key] is not value for key, value in then.items())
        return len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True))

    def restore(self) -> None:
        self.container.clear()
        if isinstance(self.saved, dict):
            for key, value in self.saved.items():
                self.container[key] = value
        else:
            self.container.extend(self.saved)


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
    """A module's mode and hooks; and, if its tensors change, its attributes, which may be their position or flag."""

    def __init__(self, module: nn.Module, values: dict[int, _Values]) -> None:
        self.module, self.training = module, module.training
        self.tensors = modules.own_tensors(module)
        self.values = [values[id(tensor)] for tensor in self.tensors.values() if id(tensor) in values]
        self.hooks = [_Slots(table) for table in modules.hook_tables(module)]
        self.slots = [_Slots(table) for table in modules.attribute_tables(module)]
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
    if isinstance(value, (dict, list)):
        yield value
    children = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    for child in (*children, *([vars(value)] if hasattr(value, "__dict__") else ())):
        yield from _containers(child, seen, depth + 1)


_Part = _Values | _Slots | _Loadable | _Module | _Groups


class Restorer:
    """Remembers the start. `learn` finds what passes change, so that `restore` has only that to do."""

    def __init__(self, holdings: Holdings, grad: bool) -> None:
        self._holdings = holdings
        leaves = self._leaves()
        total = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray) or leaf.layout == torch.strided)
        self._to_host = total > _ON_DEVICE_LIMIT_BYTES
        frozen = total > _COPY_LIMIT_BYTES and not grad
        self._watched = [(leaf, fingerprint(leaf)) for leaf in leaves if frozen and isinstance(leaf, nn.Parameter)]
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
                self._clean += map(_Slots, _containers(holder, seen))
        for inputs in holdings.inputs:
            self._clean += [_Slots(each) for value in inputs.values() for each in _containers(value, seen)]

    def _leaves(self) -> list[Any]:
        inputs = (self._holdings.input_leaves(index) for index in range(len(self._holdings.inputs)))
        found = (leaf for named in (self._holdings.state_leaves(), *inputs) for leaf in named.values())
        return list({id(leaf): leaf for leaf in found if isinstance(leaf, (torch.Tensor, np.ndarray))}.values())

    def initial(self, leaf: object) -> Any:
        """What a tensor or array held at the start, if that was kept."""
        return self._values[id(leaf)].saved if id(leaf) in self._values else None

    def untouched(self, leaf: object) -> bool:
        if id(leaf) in self._values:
            return not self._values[id(leaf)].changed()
        return any(leaf is watched for watched, _ in self._watched)

    def learn(self) -> None:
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
                    if id(tensor) not in self._values and id(tensor) not in self._late:
                        self._late.add(id(tensor))
                        self._dirty.append(_Values(tensor, self._to_host))

    def drop_new_optimizer_state(self) -> None:
        for holder in self._holdings.state.values():
            if isinstance(holder, torch.optim.Optimizer):
                for key, entry in list(holder.state.items()):
                    if any(id(tensor) in self._late for _, tensor in trees.tensors(entry)):
                        del holder.state[key]

    def restore(self) -> bool:
        """Returns whether there was anything to do."""
        for part in self._dirty:
            part.restore()
        return bool(self._dirty)
