"""A dispatch mode that reports every operator that runs: outside graphs, in interpreted graphs, and in the backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compile_gate.torch_compat import dynamo, operators, process_groups
from compile_gate.torch_compat.higher_order import HigherOrderMode

Listener = Callable[[str, list[Any], list[Any], list[Any]], None]  # name, arguments, results, arguments written
# All collectives are reported under this one name, since eager code and graphs use different operators for them.
COLLECTIVE = "collective"


def _written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an operator writes to. A higher-order operator has no schema, and gives none."""
    schema = getattr(operator, "_schema", None)
    if not schema:
        return []
    names = [argument.name for argument in schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in schema.arguments if operators.is_written(argument)]
    if "batch_norm" in operator.__name__ and "backward" not in operator.__name__ and given.get("training"):
        written += [given.get("running_mean"), given.get("running_var")]  # written, despite the schema
    return written


class Listening(HigherOrderMode):
    """A dispatch mode that calls a `Listener` after each operator."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._hear = torch.compiler.disable(listener)
        dynamo.never_compile(Listening.__torch_dispatch__)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operators.holds_subclass(func, types):
            return NotImplemented
        result = func(*args, **kwargs)
        name, written = func.__name__, _written_by(func, args, kwargs)
        gathered = process_groups.results_of(func, args, result)
        if gathered is not None:
            name, written = COLLECTIVE, gathered
        leaves = torch.utils._pytree.tree_leaves
        self._hear(name, leaves((args, kwargs)), leaves(result), leaves(written))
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
    if node is None:
        return None
    return int(node._sequence_nr())
