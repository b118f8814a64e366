"""Hearing each collective that a process issues, and torch's fake process group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

# Every collective ends in one of these operators: eager's, a graph's functional one, and those of DDP's C++ reducer.
_OPERATORS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "barrier": ("barrier", "monitored_barrier_"),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
}


@dataclass(frozen=True)
class Collective:
    kind: str
    size_bytes: int  # of the larger of what goes in and what comes out
    group: Any


def simulate(world_size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


def _described(kind: str, args: tuple[Any, ...]) -> Collective | None:
    """None while a graph is traced."""
    tensors = [[leaf for leaf in tree_leaves(each) if isinstance(leaf, torch.Tensor)] for each in args]
    if any(tensor.is_meta for each in tensors for tensor in each):
        return None
    group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
    size = 0 if kind == "barrier" else max(sum(tensor.nbytes for tensor in each) for each in tensors)
    return Collective(kind, size, group)


@contextmanager
def listening(hear: Callable[[Collective], None]) -> Iterator[None]:
    """`hear` is called before the collective begins. Unlike under a dispatch mode, code still compiles meanwhile."""
    key = torch._C.DispatchKey.BackendSelect

    def kernel(kind: str, operator: Any) -> Callable[..., Any]:
        def heard(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if collective := _described(kind, args):
                hear(collective)
            return operator.redispatch(keys.remove(key), *args, **kwargs)

        untraced: Callable[..., Any] = torch.compiler.disable(heard)
        return untraced

    library: Any = torch.library.Library("c10d", "IMPL")
    try:
        for kind, names in _OPERATORS.items():
            for name in names:
                library.impl(name, kernel(kind, getattr(torch.ops.c10d, name).default), key.name, with_keyset=True)
        yield
    finally:
        library._destroy()
