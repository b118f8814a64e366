"""Listening to every operator that runs: outside graphs, in graphs that are interpreted, and in the backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from compile_gate.torch_compat import dynamo, operators, process_groups

Listener = Callable[[str, list[Any], list[Any], list[Any]], None]  # name, arguments, results, arguments written
COLLECTIVE = "collective"  # the name of each, since eager code and graphs issue them through other operators


class Listening(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hear = torch.compiler.disable(listener)
        dynamo.never_compile(Listening.__torch_dispatch__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would trace nothing while the mode is on."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        if schema and operators.holds_subclass(func, types):
            return NotImplemented
        result = func(*args, **kwargs)
        declared = schema.arguments if schema else ()
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        if "batch_norm" in func.__name__ and "backward" not in func.__name__ and given.get("training"):
            written += [given.get("running_mean"), given.get("running_var")]  # its schema does not say so
        name = func.__name__
        if (gathered := process_groups.results_of(func, args, result)) is not None:
            name, written = COLLECTIVE, gathered
        self._hear(name, tree_leaves((args, kwargs)), tree_leaves(result), tree_leaves(written))
        return result


def storage_of(tensor: torch.Tensor) -> object:
    """Equal for tensors that share memory, and never for a later tensor at the same address."""
    return StorageWeakRef(tensor.untyped_storage())


def last_autograd_node() -> int:
    """The number of the backward that the forward operator which is running has just been given."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
