"""Restores, in place, what a pass mutates, so that every pass does the same work at the same addresses."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from compile_gate.torch_compat import modules, tensors
from compile_gate.worker.workload import objects, trees
from compile_gate.worker.workload.containers import Contents, Queues
from compile_gate.worker.workload.copies import InitialValue, Keep
from compile_gate.worker.workload.reach import MUTABLE, is_container
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

# Past this, the parameters of a workload without gradients are not copied, since a copy may not fit anywhere.
_COPY_LIMIT_BYTES = 4 * 2**30
# Copies stay on a GPU if they take no more than this share of its memory, or this many bytes.
_ON_DEVICE_SHARE, _ON_DEVICE_BYTES = 0.1, 2**30
# Past this, the state that Adam makes on its first step is not copied, and each pass starts it from zero again.
_ADAM_COPY_LIMIT_BYTES = 2**29
_MAX_DEPTH = 8


def stored_arrays(leaf: object) -> dict[str, Any]:
    """Return the plain tensors or the array in which a leaf keeps its data, by the path to each."""
    if isinstance(leaf, torch.Tensor):
        return {path: part for path, part in tensors.stored_parts(leaf).items() if not part.is_meta}
    if isinstance(leaf, np.ndarray):
        return {"": leaf}
    return {}


class _SavedStateDict:
    """The saved `state_dict` of an object whose state is plain numbers, such as a scheduler."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.saved = copy.deepcopy(holder.state_dict())

    def changed(self) -> bool:
        return repr(self.holder.state_dict()) != repr(self.saved)

    def restore(self) -> None:
        self.holder.load_state_dict(copy.deepcopy(self.saved))


class _SavedHooks:
    """The saved hooks of a module.

    A call may install or remove hooks once, and note elsewhere that it did, as transformers and lazy modules do. So the
    first change by a call is kept. A change by a `Do`, or by a later pass, is undone.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tables = self.snapshot()
        self.keeps_first_change = True

    def snapshot(self) -> list[Contents]:
        return [Contents(table) for table in modules.hook_tables(self._module)]

    def changed(self) -> bool:
        if not any(table.changed() for table in self._tables):
            return False
        if self.keeps_first_change:
            self._tables = self.snapshot()
            self.keeps_first_change = False
            return False
        return True

    def restore(self) -> None:
        for table in self._tables:
            if table.changed():
                table.restore()


class _SavedModule:
    """The saved training mode and attributes of a module.

    The attributes, which may hold a cache's position, are restored only if the module's tensors change too.
    """

    def __init__(self, module: nn.Module, values: dict[int, InitialValue]) -> None:
        self.module = module
        self.training = module.training
        self.tensors = modules.own_tensors(module)
        self.values: list[InitialValue] = []
        for tensor in self.tensors.values():
            parts = stored_arrays(tensor).values()
            self.values += [values[id(part)] for part in parts if id(part) in values]
        self.slots = [Contents(table) for table in modules.attribute_tables(module)]
        self.stateful = False

    def changed(self) -> bool:
        if any(slots.changed() for slots in self.slots):
            now = modules.own_tensors(self.module)
            rebound = any(now.get(name) is not tensor for name, tensor in self.tensors.items())
            self.stateful = self.stateful or rebound or any(values.changed() for values in self.values)
        return self.stateful or self.module.training != self.training

    def restore(self) -> None:
        self.module.training = self.training
        if not self.stateful:
            return
        for slots in self.slots:
            if slots.changed():
                slots.restore()


class _SavedParamGroups:
    """The saved hyperparameters of an optimizer, such as the learning rate, which a scheduler changes.

    The optimizer's flags are left alone, because compiling sets some of them.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.saved = []
        for group in optimizer.param_groups:
            rates = {key: value for key, value in group.items() if isinstance(value, (float, tuple))}
            self.saved.append((group, rates))

    def changed(self) -> bool:
        for group, rates in self.saved:
            for key, value in rates.items():
                if group[key] is not value:
                    return True
        return False

    def restore(self) -> None:
        for group, rates in self.saved:
            group.update(rates)


def _containers(value: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    """Yield the mutable containers in a value, including the `__dict__` of each object in it."""
    atoms = (torch.Tensor, np.ndarray, nn.Module, torch.optim.Optimizer, *trees.NUMBERS, *trees.WORDS, *trees.CODE)
    if id(value) in seen or depth > _MAX_DEPTH or not objects.is_readable(value) or isinstance(value, atoms):
        return
    seen.add(id(value))
    if issubclass(type(value), MUTABLE):
        yield value
    children = []
    if is_container(value):
        children = [child for _, child in objects.items(value)]
    if hasattr(value, "__dict__"):
        children.append(vars(value))
    for child in children:
        yield from _containers(child, seen, depth + 1)


_Part = InitialValue | Contents | _SavedStateDict | _SavedHooks | _SavedModule | _SavedParamGroups


def _total_bytes(leaves: Iterable[Any]) -> int:
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray) or leaf.layout == torch.strided)


class Restorer:
    """Saves a workload's initial state and inputs, and restores them between passes.

    `learn` finds what passes change, so that `restore` touches nothing else. Large copies go into `folder`.
    """

    def __init__(self, workload_tensors: WorkloadTensors, grad: bool, device: torch.device, folder: Path) -> None:
        self._workload_tensors = workload_tensors
        self._folder = folder
        self._queues = Queues(workload_tensors.roots)
        device_bytes = 0
        if device.type == "cuda":
            device_bytes = torch.cuda.get_device_properties(device).total_memory
        self._room_bytes = max(_ON_DEVICE_BYTES, _ON_DEVICE_SHARE * device_bytes)
        leaves = self._leaves()
        too_large = _total_bytes(leaves) > _COPY_LIMIT_BYTES and not grad
        uncopied: set[int] = set()
        for leaf in workload_tensors.state_leaves().values():
            if too_large and isinstance(leaf, nn.Parameter):
                uncopied.update(map(id, stored_arrays(leaf).values()))
        keep = self._place_for([leaf for leaf in leaves if id(leaf) not in uncopied])
        self._values = {
            id(leaf): InitialValue(leaf, Keep.NOTHING if id(leaf) in uncopied else keep, folder) for leaf in leaves
        }
        self._clean: list[_Part] = [*self._values.values()]
        self._dirty: list[_Part] = []
        self._new_optimizer_state: set[int] = set()
        seen: set[int] = set()
        for holder in workload_tensors.state.values():
            if isinstance(holder, nn.Module):
                self._clean += [_SavedModule(module, self._values) for module in holder.modules()]
                self._clean += map(_SavedHooks, holder.modules())
            elif isinstance(holder, torch.optim.Optimizer):
                self._clean.append(_SavedParamGroups(holder))
            elif hasattr(holder, "load_state_dict") and not any(trees.tensors(holder.state_dict())):
                self._clean.append(_SavedStateDict(holder))
            else:
                self._clean += map(Contents, _containers(holder, seen))
        for inputs in workload_tensors.inputs:
            for value in inputs.values():
                self._clean += map(Contents, _containers(value, seen))

    def _leaves(self) -> list[Any]:
        """Return each tensor and array of the state and the inputs once."""
        leaves = list(self._workload_tensors.state_leaves().values())
        for index in range(len(self._workload_tensors.inputs)):
            leaves += self._workload_tensors.input_leaves(index).values()
        by_id = {}
        for leaf in leaves:
            for part in stored_arrays(leaf).values():
                by_id[id(part)] = part
        return list(by_id.values())

    def _place_for(self, leaves: list[Any]) -> Keep:
        """Choose where to keep copies of these leaves, and reserve the room if that is on the device."""
        needed = _total_bytes(leaves)
        if needed > self._room_bytes:
            return Keep.OFF_DEVICE
        self._room_bytes -= needed
        return Keep.BESIDE_IT

    def start_of(self, leaf: object) -> InitialValue | None:
        return self._values.get(id(leaf))

    def copy_to_read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of the tensor's present value. It may be the saved one, so nobody may write to it."""
        start = self.start_of(tensor)
        if start and start.equals_its_copy_in_memory():
            saved: torch.Tensor = start.saved
            return saved
        return tensor.detach().clone()

    @property
    def changes_tensors(self) -> bool:
        return any(isinstance(part, InitialValue) for part in self._dirty)

    def restored_ids(self) -> set[int]:
        """Return the ids of the tensors and arrays that passes are known to change."""
        return {id(part.leaf) for part in self._dirty if isinstance(part, InitialValue)}

    @property
    def cannot_restore(self) -> bool:
        """Whether a pass changed a tensor that was too large to copy."""
        return any(isinstance(part, InitialValue) and part.keep is Keep.NOTHING for part in self._dirty)

    @contextmanager
    def watching_action(self) -> Iterator[None]:
        """Wrap a `Do` of the first pass, to find the hooks that it changes."""
        watched = [(part, part.snapshot()) for part in self._clean if isinstance(part, _SavedHooks)]
        yield
        for hooks, tables in watched:
            if any(table.changed() for table in tables):
                hooks.keeps_first_change = False

    def learn(self) -> bool:
        """Find what the last pass changed, and return whether it showed a queue that no earlier pass did."""
        changed = [part.changed() for part in self._clean]
        self._dirty += [part for part, dirty in zip(self._clean, changed, strict=True) if dirty]
        self._clean = [part for part, dirty in zip(self._clean, changed, strict=True) if not dirty]
        for holder in self._workload_tensors.state.values():
            if isinstance(holder, torch.optim.Optimizer):
                self._learn_new_state(holder)
        return self._queues.learn()

    def _learn_new_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Save the state that an optimizer created on its first step.

        Dropping that state would recompile, and would break a captured graph. So later passes start from what the first
        pass left in it, or from zeros if it is Adam's and too large to copy.
        """
        state = [
            tensor
            for _, tensor in trees.tensors(list(optimizer.state.values()))
            if id(tensor) not in self._new_optimizer_state
        ]
        new = []
        parts: list[Any] = []
        for tensor in state:
            tensor_parts = stored_arrays(tensor).values()
            if any(id(part) not in self._values for part in tensor_parts):
                new.append(tensor)
                parts += tensor_parts
        is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        from_zero = is_adam and _total_bytes(parts) > _ADAM_COPY_LIMIT_BYTES
        keep = Keep.ZEROS if from_zero else self._place_for(parts)
        self._new_optimizer_state.update(map(id, new))
        self._dirty += [InitialValue(part, keep, self._folder) for part in parts]

    def drop_new_optimizer_state(self) -> None:
        """Remove the optimizer state that the passes created."""
        for holder in self._workload_tensors.state.values():
            if isinstance(holder, torch.optim.Optimizer):
                for key, entry in list(holder.state.items()):
                    if any(id(tensor) in self._new_optimizer_state for _, tensor in trees.tensors(entry)):
                        del holder.state[key]

    def restore(self, *, values_only: bool = False) -> bool:
        """Restore all that passes are known to change, and return whether that may have queued work on the device.

        With `values_only`, queues, hooks and the attributes of modules are left as they are.
        """
        if not values_only:
            self._queues.restore()
        for part in self._dirty:
            if isinstance(part, _SavedHooks) and values_only:
                continue
            if isinstance(part, _SavedModule) and values_only:
                part.module.training = part.training
            else:
                part.restore()
        return bool(self._dirty)
