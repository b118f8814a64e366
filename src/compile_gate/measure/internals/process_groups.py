"""Hearing each collective that a process issues, and torch's fake process group."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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
BETWEEN_TWO = ("send", "recv")
_LETTING_GO_S = 0.002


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
def _around_each(before: Callable[[Collective], None], after: Callable[[Collective, Any], None]) -> Iterator[None]:
    """Unlike under a dispatch mode, code still compiles meanwhile."""
    key = torch._C.DispatchKey.BackendSelect

    def kernel(kind: str, operator: Any) -> Callable[..., Any]:
        def heard(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if collective := _described(kind, args):
                before(collective)
            result = operator.redispatch(keys.remove(key), *args, **kwargs)
            if collective:
                after(collective, result)
            return result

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


def listening(hear: Callable[[Collective], None]) -> AbstractContextManager[None]:
    """`hear` is called before the collective begins."""
    return _around_each(hear, lambda collective, result: None)


def one_at_a_time() -> AbstractContextManager[None]:
    """Each collective ends, and the thread that ran it lets go of its tensors, before the caller goes on."""

    def wait(collective: Collective, result: Any) -> None:
        if collective.kind not in BETWEEN_TWO:
            _wait_for(result)
            time.sleep(_LETTING_GO_S)

    return _around_each(lambda collective: None, wait)


def _wait_for(result: Any) -> None:
    for work in (each for each in tree_leaves(result) if isinstance(each, torch.ScriptObject)):
        dist.Work.unbox(work).wait()


def results_of(operator: Any, args: Any, result: Any) -> list[Any] | None:
    """If this operator began a collective, wait for that and return the tensors that it wrote."""
    namespace, name = getattr(operator, "namespace", ""), operator.__name__
    if namespace == "c10d" and not name.startswith("send"):
        _wait_for(result)
        return tree_leaves(args[0])
    if namespace == "_c10d_functional" and not name.startswith(("wait_tensor", "_wrap")):
        return [torch.ops._c10d_functional.wait_tensor(each) for each in tree_leaves(result)]
    return None
