"""The tensors that a workload holds, under names that are the same in every build."""

import copy
import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from compile_gate.declare import Call, DeclarationError, Do, Workload
from compile_gate.torch_compat import modules, parallelism
from compile_gate.worker.workload import objects, trees

_SEARCH_DEPTH = 3


def contents(holder: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each leaf in one entry of a workload's state."""
    if isinstance(holder, nn.Module):
        for prefix, module in holder.named_modules(prefix=path):
            for name, tensor in modules.own_tensors(module).items():
                yield modules.plain_name(f"{prefix}.{name}"), tensor
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                yield from trees.leaves(module.get_extra_state(), modules.plain_name(f"{prefix}.extra_state"))
    elif isinstance(holder, torch.optim.Optimizer):
        # Tensors only: compiling changes the flags of an optimizer's groups.
        for index, group in enumerate(holder.param_groups):
            yield from trees.tensors(group["params"], f"{path}.param_groups[{index}]['params']")
        yield from trees.tensors(holder.state_dict(), path)
    else:
        if hasattr(holder, "state_dict"):
            holder = holder.state_dict()
        yield from trees.leaves(holder, path)


def _unwrapped(function: Any) -> Any:
    """Return the function under its decorators, but stop at a bound method.

    The function under a bound method's own decorators no longer knows its `self`.
    """
    return inspect.unwrap(function, stop=lambda wrapper: not inspect.isfunction(wrapper))


def _references(function: Any) -> dict[str, Any]:
    """Return the values that a callable, a container or another object refers to directly, by name."""
    if isinstance(function, functools.partial):
        return {
            "func": function.func,
            **{f"args[{index}]": arg for index, arg in enumerate(function.args)},
            **function.keywords,
        }
    if inspect.ismethod(function):
        return {"self": function.__self__}
    if inspect.isfunction(function):
        inner = _unwrapped(function)
        if inner is not function:
            if isinstance(inner, nn.Module):
                return {"wrapped": inner}
            return _references(inner)
        with suppress(ValueError):  # an empty closure cell
            found = inspect.getclosurevars(function)
            return {**found.globals, **found.nonlocals}
    if issubclass(type(function), (list, tuple, dict)):
        return {f"[{objects.safe_repr(key)}]": item for key, item in objects.items(function)}
    if isinstance(function, (*trees.CODE, *trees.WORDS)):
        return {}
    return trees.attributes(function)


def _reachable(function: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the modules and tensors that a function closes over.

    They are not state, but they have gradients and take memory.
    """
    for name, value in _references(function).items():
        if not objects.is_readable(value):
            continue
        if isinstance(value, (nn.Module, torch.Tensor)):
            yield path + name, value
        elif depth < _SEARCH_DEPTH:
            prefix = path + name if isinstance(value, (list, tuple, dict)) else ""
            yield from _reachable(value, prefix, depth + 1)


def _named_state(workload: Workload) -> dict[str, Any]:
    if isinstance(workload.state, dict):
        return dict(workload.state)
    return {f"state[{index}]": holder for index, holder in enumerate(workload.state)}


def _named_inputs(call: Call) -> dict[str, Any]:
    return {f"args[{index}]": value for index, value in enumerate(call.args)} | call.kwargs


class WorkloadTensors:
    """A workload's state, its inputs, and the other tensors that its function can reach."""

    def __init__(self, workload: Workload) -> None:
        self.steps = [step if isinstance(step, (Call, Do)) else Call(*step) for step in workload.calls]
        self.calls = calls = [step for step in self.steps if isinstance(step, Call)]
        self.state = _named_state(workload)
        for name, holder in self.state.items():
            if not hasattr(holder, "state_dict") and not any(trees.tensors(holder)):
                raise DeclarationError(f"Workload: {name} is a {type(holder).__name__}, not a tensor or a state_dict()")
        function = _unwrapped(workload.fn)
        owner = getattr(function, "__self__", function)
        is_named = isinstance(workload.state, dict) and any(holder is owner for holder in self.state.values())
        if isinstance(owner, (nn.Module, torch.optim.Optimizer)) and not is_named:
            name = "model" if isinstance(owner, nn.Module) else "optimizer"
            self.state[name] = owner
        self.inputs = [_named_inputs(call) for call in calls]
        self.roots = self.state | {"fn": workload.fn}
        self._reachable: dict[str, Any] = {}
        if not isinstance(function, nn.Module):
            self._reachable = dict(_reachable(function))
        parallelism.note_shards(self.modules())

    def with_call(self, index: int, call: Call) -> "WorkloadTensors":
        """Return a view of the same workload, in which one call has other arguments."""
        other = copy.copy(self)
        other.calls = [*self.calls[:index], call, *self.calls[index + 1 :]]
        other.inputs = [_named_inputs(call) for call in other.calls]
        return other

    def state_leaves(self) -> dict[str, Any]:
        """Return each leaf of the state. A tensor that has several names appears once, under the first."""
        seen: set[int] = set()
        found = {}
        for name, holder in self.state.items():
            for path, leaf in contents(holder, name):
                if not isinstance(leaf, torch.Tensor) or id(leaf) not in seen:
                    seen.add(id(leaf))
                    found[path] = leaf
        return found

    def declared_state(self) -> dict[str, Any]:
        """Return the state without the tensors that modules hold as plain attributes."""
        loose: set[int] = set()
        for module in self.modules():
            loose.update(map(id, vars(module).values()))
        return {path: leaf for path, leaf in self.state_leaves().items() if id(leaf) not in loose}

    def input_leaves(self, index: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in self.inputs[index].items():
            found.update(trees.leaves(value, name))
        return found

    def weights(self) -> dict[str, torch.Tensor]:
        """Return the tensors of the state and those that the function can reach, each once. Inputs are not searched."""
        leaves = list(self.state_leaves().items())
        for name, holder in self._reachable.items():
            leaves += contents(holder, name)
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for path, leaf in leaves:
            if isinstance(leaf, torch.Tensor):
                named.setdefault(id(leaf), (path, leaf))
        return dict(named.values())

    def largest_call(self, among_first: int | None = None) -> int:
        """Return the index of the call whose tensors have the most elements."""

        def elements(index: int) -> int:
            return sum(tensor.numel() for tensor in self.input_tensors(index).values())

        return max(range(len(self.calls))[:among_first], key=elements)

    def input_tensors(self, index: int) -> dict[str, torch.Tensor]:
        return {path: leaf for path, leaf in self.input_leaves(index).items() if isinstance(leaf, torch.Tensor)}

    def all_tensors(self) -> list[torch.Tensor]:
        found = list(self.weights().values())
        for index in range(len(self.inputs)):
            found += self.input_tensors(index).values()
        return list({id(tensor): tensor for tensor in found}.values())

    def device(self) -> torch.device:
        """Return the device of the first CUDA tensor, or the CPU if there is none."""
        for tensor in self.all_tensors():
            if tensor.is_cuda:
                return tensor.device
        return torch.device("cpu")

    def weight_ids(self) -> set[int]:
        """Return the ids of the parameters and of the optimizers' state, as opposed to buffers and inputs."""
        found: set[int] = set()
        for holder in self.state.values():
            if isinstance(holder, torch.optim.Optimizer):
                found.update(id(tensor) for _, tensor in contents(holder, ""))
        return found | {id(leaf) for leaf in self.state_leaves().values() if isinstance(leaf, nn.Parameter)}

    def models(self) -> dict[str, nn.Module]:
        """Return the modules that the workload holds itself, each once and by name, without their submodules."""
        named: dict[int, tuple[str, nn.Module]] = {}
        for name, holder in (*self.state.items(), *self._reachable.items()):
            if isinstance(holder, nn.Module):
                named.setdefault(id(holder), (name, holder))
        return dict(named.values())

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        """Return each module with its path in the model that holds it, which compiling does not change."""
        found = []
        for holder in (*self.state.values(), *self._reachable.values()):
            if not isinstance(holder, nn.Module):
                continue
            for path, module in holder.named_modules():
                plain_path = f"{path}.".replace("_orig_mod.", "").rstrip(".")
                found.append((plain_path, module))
        return found

    def modules(self) -> list[nn.Module]:
        return [module for _, module in self.named_modules()]
