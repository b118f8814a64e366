"""A dispatch mode that reports every operator that runs: outside graphs, in interpreted graphs, and in the backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from compile_gate.torch_compat import dynamo, operators, process_groups

Listener = Callable[[str, list[Any], list[Any], list[Any]], None]  # name, arguments, results, arguments written
# All collectives are reported under this one name, since eager code and graphs use different operators for them.
COLLECTIVE = "collective"


class Listening(TorchDispatchMode):
    """A dispatch mode that calls a `Listener` after each operator."""

    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hear = torch.compiler.disable(listener)
        dynamo.never_compile(Listening.__torch_dispatch__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let Dynamo trace while the mode is on. By default it would trace nothing."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        if schema and operators.holds_subclass(func, types):
            return NotImplemented
        result = func(*args, **kwargs)
        declared = schema.arguments if schema else ()
        given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
        written = [
            given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write
        ]
        if "batch_norm" in func.__name__ and "backward" not in func.__name__ and given.get("training"):
            written += [given.get("running_mean"), given.get("running_var")]  # written, despite the schema
        name = func.__name__
        if (gathered := process_groups.results_of(func, args, result)) is not None:
            name, written = COLLECTIVE, gathered
        self._hear(name, tree_leaves((args, kwargs)), tree_leaves(result), tree_leaves(written))
        return result


def storage_of(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors that share a storage.

    A later tensor at the same address gets a different key.
    """
    return StorageWeakRef(tensor.untyped_storage())


def last_autograd_node() -> int:
    """Return the sequence number of the autograd node that was just made for the running forward operator."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_autograd_node() -> int | None:
    """Return the sequence number of the autograd node that is running, or None outside a backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
