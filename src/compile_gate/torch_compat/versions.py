"""Hides writes to tensors from autograd, for writes that are undone before any backward needs the tensors."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch

from compile_gate.torch_compat import hooks


def keep(undo: ExitStack, tensors: Iterable[torch.Tensor]) -> None:
    """Give the tensors their present versions back when `undo` closes.

    A paused script may hold a graph that saved them, whose backward would otherwise refuse to run.
    """
    preserved = tuple(tensors)

    def preserve(changes: ExitStack) -> None:
        changes.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(preserved))

    hooks.install("tensor_versions", undo, preserve)
