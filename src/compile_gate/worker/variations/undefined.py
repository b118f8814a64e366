"""Finds the operators whose result torch leaves undefined for the values that they get.

Repeating an input can make two scores tie, or two indices write to one place. Either build may then be right.
"""

from typing import Any

import torch

from compile_gate.torch_compat import tensors

_RANKING = ("sort.default", "topk.default", "argsort.default", "kthvalue.default", "median.dim", "mode.default")
_WRITING = ("index_put", "_index_put_impl", "index_copy", "scatter.src", "scatter_.src", "put")


def _has_ties(values: torch.Tensor, results: list[Any]) -> bool:
    """Whether a value that was ranked or picked occurs more than once in its row, along any dimension."""
    picked = [result for result in results if isinstance(result, torch.Tensor) and result.dtype == values.dtype]
    for dim in range(values.dim()):
        ordered = values.sort(dim).values.movedim(dim, -1)
        tied = ordered[..., 1:][ordered[..., 1:] == ordered[..., :-1]]
        if len(tied) and (not picked or torch.isin(picked[0], tied).any()):
            return True
    return False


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
    """Collects the names of such operators from the dispatcher, which reports to `hear`."""

    def __init__(self) -> None:
        self.operators: set[str] = set()

    def hear(self, name: str, arguments: list[Any], results: list[Any], written: list[Any]) -> None:
        if name in self.operators or not name.startswith((*_RANKING, *_WRITING)):
            return
        with tensors.unobserved():
            is_undefined = _has_ties(arguments[0], results) if name in _RANKING else _writes_twice(name, arguments)
        if is_undefined:
            self.operators.add(name)
