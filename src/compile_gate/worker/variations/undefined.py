"""Finds the operators whose result torch leaves undefined for the values that they get.

Repeating an input can make two scores tie, or two indices write to one place. Either build may then be right.
"""

from typing import Any

import torch

from compile_gate.torch_compat import tensors

_SORTING = ("sort.default", "argsort.default")
_SORTING_WITH_STABLE_FLAG = ("sort.stable", "argsort.stable")
_SELECTING_BY_K = ("topk.default", "kthvalue.default")
_RANKING = (*_SORTING, *_SORTING_WITH_STABLE_FLAG, *_SELECTING_BY_K, "median.dim", "mode.default")
_WRITING = ("index_put", "_index_put_impl", "index_copy", "scatter.src", "scatter_.src", "put")


def _ranked_dim(name: str, arguments: list[Any]) -> int:
    """Return the dimension along which an operator ranks. The dispatcher leaves it out if it is the default."""
    integers = [argument for argument in arguments if type(argument) is int]
    if name in _SELECTING_BY_K:
        integers = integers[1:]
    return integers[0] if integers else -1


def _has_ties(name: str, arguments: list[Any], results: list[Any]) -> bool:
    """Whether a value that an operator sorted or selected occurs more than once in its own row."""
    values = arguments[0]
    is_stable = name in _SORTING_WITH_STABLE_FLAG and arguments[1]
    if is_stable or values.numel() < 2:
        return False
    dim = _ranked_dim(name, arguments)
    rows = values.movedim(dim, -1).reshape(-1, values.shape[dim]).double()
    ordered = rows.contiguous().sort().values
    if name in (*_SORTING, *_SORTING_WITH_STABLE_FLAG):
        return bool((ordered[:, 1:] == ordered[:, :-1]).any())
    selected = results[0]
    if name == "topk.default":
        selected = selected.movedim(dim, -1)
    selected = selected.reshape(len(rows), -1).double().contiguous()
    occurrences = torch.searchsorted(ordered, selected, right=True) - torch.searchsorted(ordered, selected)
    return bool((occurrences > 1).any())


def _writes_twice(name: str, arguments: list[Any]) -> bool:
    """Whether an indexed write that does not accumulate has the same index twice."""
    options = [argument for argument in arguments if isinstance(argument, int)]
    indices = [argument for argument in arguments[1:] if isinstance(argument, torch.Tensor)][:-1]
    if not indices or any(index.dtype == torch.bool or not index.numel() for index in indices):
        return False
    if name.startswith("scatter"):
        ordered = indices[0].sort(options[0]).values
        return bool(indices[0].dim()) and bool((ordered.diff(dim=options[0]) == 0).any())
    accumulates = "put" in name and bool(options) and options[0]
    places = torch.stack([index.flatten() for index in torch.broadcast_tensors(*indices)], 1)
    return not accumulates and len(places.unique(dim=0)) < len(places)


class UndefinedResults:
    """Collects the names of operators that met a tie or wrote twice to one place. Give `hear` to a dispatch mode."""

    def __init__(self) -> None:
        self.operators: set[str] = set()

    def hear(self, name: str, arguments: list[Any], results: list[Any], written: list[Any]) -> None:
        if name in self.operators or not name.startswith((*_RANKING, *_WRITING)):
            return
        with tensors.unobserved():
            is_undefined = _has_ties(name, arguments, results) if name in _RANKING else _writes_twice(name, arguments)
        if is_undefined:
            self.operators.add(name)
