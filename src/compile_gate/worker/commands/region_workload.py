"""Makes a workload of a script's live callable, with the arguments and the settings of one real call."""

import gc
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from compile_gate.declare import Call, Workload
from compile_gate.torch_compat import compiled_calls
from compile_gate.torch_compat.compiled_calls import CompiledCall
from compile_gate.worker.workload import reach
from compile_gate.worker.workload.containers import Contents

# The types that hold a script's training state.
_STATEFUL_TYPES = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_MAX_TENSOR_BYTES = 2**26  # a larger tensor that needs no gradient is taken for data, which calls do not change
_MAX_LIST_LENGTH = 10_000
_MAX_DICT_LENGTH = 200  # a longer one is data, such as a vocabulary


def _detached(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    """Return an argument with its tensors cut off from the script's autograd graph.

    A container is copied only if it holds such a tensor. `copies` makes sure that a tensor that is passed
    twice stays one object.
    """
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        if id(value) not in copies:
            copies[id(value)] = value.detach().requires_grad_()
            vars(copies[id(value)]).update(vars(value))  # such as the marks of `mark_dynamic`
        return copies[id(value)]
    if type(value) is dict:
        items = {key: _detached(item, copies) for key, item in value.items()}
        is_unchanged = all(items[key] is item for key, item in value.items())
        return value if is_unchanged else items
    if type(value) in (list, tuple):
        entries = [_detached(entry, copies) for entry in value]
        is_unchanged = all(new is old for new, old in zip(entries, value, strict=True))
        return value if is_unchanged else type(value)(entries)
    return value


def _is_state(value: Any) -> bool:
    """Whether a call may change this value, so that it must be restored between passes."""
    if not issubclass(type(value), torch.Tensor):
        return issubclass(type(value), _STATEFUL_TYPES)
    if not value.is_leaf:
        return False
    return bool(value.requires_grad or value.numel() * value.element_size() <= _MAX_TENSOR_BYTES)


def _reachable_state(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Return the modules, optimizers and tensors that can be reached from `roots`, by the name of their variable."""
    found: dict[str, Any] = {}
    held: set[int] = set()

    def add(name: str, value: Any) -> None:
        if id(value) in held or not _is_state(value):
            return
        found[name] = value
        if isinstance(value, nn.Module):
            held.update(map(id, value.modules()))
        else:
            held.add(id(value))

    for name, value in roots.items():
        add(name, value)
    for path, variables in reach.owners(roots):
        if id(variables.owner) in held:
            continue
        for name, value in variables.read().items():
            full_name = f"{path}.{name}".removeprefix("fn.")
            add(full_name, value)
            if reach.is_container(value):
                for key, child in reach.children(value):
                    add(f"{full_name}[{key!r}]", child)
    return found


def _state_of_wrapped_functions(model: nn.Module) -> dict[str, Any]:
    """Return the state outside a module that the user's functions in it reach, as in a `TensorDictModule(update)`."""
    functions = {
        f"{path}.{name}": value
        for path, module in model.named_modules(prefix="model")
        for name, value in vars(module).items()
        if inspect.isfunction(value) and reach.is_the_users(value)
    }
    own = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
    return {name: value for name, value in _reachable_state(functions).items() if id(value) not in own}


def _numbers_in(table: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if type(value) in (int, float)}


class _PlainStateSnapshot:
    """A snapshot of the plain Python state that can be reached from `roots`: numbers, numbers in dicts, and lists.

    All builds share the script's process, so each would otherwise start from what the one before it left.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._numbers: list[tuple[reach.Attributes | reach.Variables, dict[str, Any]]] = []
        self._items: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[Contents] = []
        for _, variables in reach.owners(roots):
            values = variables.read()
            numbers = _numbers_in(values)
            if numbers:
                self._numbers.append((variables, numbers))
            tables = (value for value in values.values() if type(value) is dict and len(value) <= _MAX_DICT_LENGTH)
            self._items += [(table, _numbers_in(table)) for table in tables]
            lists = (value for value in values.values() if type(value) is list and len(value) <= _MAX_LIST_LENGTH)
            self._lists += map(Contents, lists)

    def restore(self) -> None:
        for variables, numbers in self._numbers:
            now = variables.read()
            for name, number in numbers.items():
                if now.get(name) is not number:
                    variables.write(name, number)
        for table, numbers in self._items:
            table.update(numbers)
        for contents in self._lists:
            if contents.changed():
                contents.restore()


@contextmanager
def _autocast(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)  # torch clears it only when the script leaves its own autocast
        for device_type, dtype in dtypes.items():
            stack.enter_context(torch.autocast(device_type, dtype))
        yield


def _leave_autocast(undo: ExitStack) -> dict[str, torch.dtype]:
    """Turn the script's autocast off until `undo` closes, and return its dtype for each type of device.

    The workload enters it again around each forward. The backward and the gate's own arithmetic stay outside it.
    """
    dtypes = {name: torch.get_autocast_dtype(name) for name in ("cpu", "cuda") if torch.is_autocast_enabled(name)}
    for device_type in dtypes:
        torch.set_autocast_enabled(device_type, False)
        undo.callback(torch.set_autocast_enabled, device_type, True)
    torch.clear_autocast_cache()
    return dtypes


def _freeze_objects(undo: ExitStack) -> None:
    """Hide the script's objects from the garbage collector, which the search for leaks runs many times."""
    gc.collect()
    if not gc.get_freeze_count():  # what the script froze itself must stay frozen
        undo.callback(gc.unfreeze)
    gc.freeze()


def make(undo: ExitStack, call: CompiledCall, earlier: Sequence[Call] = ()) -> Workload:
    """Return the workload of the `earlier` calls and this one. The script's settings come back when `undo` closes."""
    _freeze_objects(undo)
    autocast_dtypes = _leave_autocast(undo)
    undo.enter_context(compiled_calls.saving_tensors_plainly())
    copies: dict[int, torch.Tensor] = {}
    args = _detached(call.args, copies)
    kwargs = _detached(call.kwargs, copies)
    calls = [Call(*_detached(kept.args, copies), **_detached(kept.kwargs, copies)) for kept in earlier]
    function = call.rewrapped()
    roots = {"self": call.target.__self__} if inspect.ismethod(call.target) else {}
    roots["fn"] = call.target
    if isinstance(call.target, nn.Module):
        state = {"model": call.target, **_state_of_wrapped_functions(call.target)}
    else:
        arguments = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        stateful_arguments = {
            name: value for name, value in arguments.items() if issubclass(type(value), _STATEFUL_TYPES)
        }
        state = _reachable_state(roots | stateful_arguments)
    return Workload(
        function,
        [*calls, Call(*args, **kwargs)],
        self_compiled=True,
        grad=torch.is_grad_enabled() and not call.is_package,
        state=state,
        reset=_PlainStateSnapshot(roots).restore,
        context=partial(_autocast, autocast_dtypes) if autocast_dtypes else None,
    )
