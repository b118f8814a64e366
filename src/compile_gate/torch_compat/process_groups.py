"""Hearing each collective that a process issues, and torch's fake process group."""

import functools
import importlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

# Every collective ends in an operator of one of these: eager's, a graph's functional one, and those of DDP's C++
# reducer in `c10d`; those on symmetric memory, which bypass the process group, in `symm_mem`.
_NAMESPACES = ("c10d", "symm_mem")
# An operator has the kind of the first pattern that matches whole words of its name.
_KINDS = {
    "all_reduce": "all_?reduce",
    "all_gather": "all_?gather",
    "all_to_all": "all_?to_?all",
    "reduce_scatter": "reduce_scatter",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
    "send": "send",
    "recv": "recv",
    "put": "put|memcpy_to_multicast",
    "get": "(nccl|nvshmem)_get",
}
BETWEEN_TWO = ("send", "recv", "put", "get")
_LETTING_GO_S = 0.002


@dataclass(frozen=True)
class Collective:
    kind: str
    size_bytes: int  # of the larger of what goes in and what comes out
    group: Any  # None if the operator names no process group
    device_type: str | None  # of its tensors, if it has any


def simulate(world_size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


@functools.cache
def kind_of(name: str) -> str | None:
    """The kind of collective that an operator's name stands for, such as "all_reduce" for `two_shot_all_reduce_`."""
    for kind, words in _KINDS.items():
        if re.search(f"(^|_)({words})(_|$)", name):
            return kind
    return None


@functools.cache
def _operators() -> dict[Any, str]:
    """Each operator that communicates, with its kind. They are read from torch, since its releases add some."""
    importlib.import_module("torch.distributed._symmetric_memory")  # it defines some operators in Python
    found = {}
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified_name.partition("::")
        if namespace not in _NAMESPACES:
            continue
        name, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name)
        operator = getattr(packet, overload or "default")
        if kind := kind_of(name):
            found[operator] = kind
        elif any(argument.name == "process_group" for argument in operator._schema.arguments):
            found[operator] = name.strip("_")
    return found


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _size_bytes(value: Any) -> int:
    """A sparse tensor counts as if it were dense, which is the same on every rank."""
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(value))


def _by_name(operator: Any, args: Any) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))


def _group(given: dict[str, Any]) -> Any:
    if "process_group" in given:
        return dist.ProcessGroup.unbox(given["process_group"])
    try:
        return torch._C._distributed_c10d._resolve_process_group(given["group_name"])
    except (KeyError, RuntimeError):  # it names a peer, or a group that only symmetric memory knows
        return None


def _symmetric_size_bytes(kind: str, given: dict[str, Any], group: Any) -> int:
    """What a `symm_mem` operator exchanges. Its other arguments are weights and workspaces, which stay local."""
    if kind == "reduce_scatter" and "B" in given:  # fused with a matmul, whose product is scattered
        rows, columns = given["A"].shape[:-1].numel(), given["B"].shape[-1]
        dtype = given.get("out_dtype") or given["A"].dtype
        return int(rows * columns * dtype.itemsize)
    first = next(iter(given.values()))
    size = _size_bytes(given.get("local_input", first))
    if kind == "all_gather" and group is not None:
        return int(size * group.size())
    return size


def _described(kind: str, operator: Any, args: tuple[Any, ...]) -> Collective | None:
    """None while a graph is traced."""
    tensors = _tensors(args)
    if any(tensor.is_meta for tensor in tensors):
        return None
    given = _by_name(operator, args)
    group = _group(given)
    if kind == "barrier":
        size = 0
    elif operator.namespace == "symm_mem":
        size = _symmetric_size_bytes(kind, given, group)
    else:
        size = max(map(_size_bytes, args))
    return Collective(kind, size, group, tensors[0].device.type if tensors else None)


@contextmanager
def _around_each(before: Callable[[Collective], None], after: Callable[[Collective, Any], None]) -> Iterator[None]:
    """Call these around each collective. Unlike under a dispatch mode, code still compiles meanwhile.

    A collective that is made of others, as some of `symm_mem` are, is heard once.
    """
    key = torch._C.DispatchKey.BackendSelect
    busy_threads: set[int] = set()

    def kernel(kind: str, operator: Any) -> Callable[..., Any]:
        def heard(keys: Any, *args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            collective = None if thread in busy_threads else _described(kind, operator, args)
            if collective is None:
                return operator.redispatch(keys.remove(key), *args, **kwargs)
            before(collective)
            busy_threads.add(thread)
            try:
                result = operator.redispatch(keys.remove(key), *args, **kwargs)
            finally:
                busy_threads.remove(thread)
            after(collective, result)
            return result

        untraced: Callable[..., Any] = torch.compiler.disable(heard)
        return untraced

    libraries: dict[str, Any] = {namespace: torch.library.Library(namespace, "IMPL") for namespace in _NAMESPACES}
    try:
        for operator, kind in _operators().items():
            libraries[operator.namespace].impl(operator, kernel(kind, operator), key.name, with_keyset=True)
        yield
    finally:
        for library in libraries.values():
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
    """Wait for each `Work` in an operator's result. A synchronous NCCL collective has none, and needs no wait."""
    for leaf in tree_leaves(result):
        work = dist.Work.unbox(leaf) if isinstance(leaf, torch.ScriptObject) else None
        if work is not None:
            work.wait()


def _written(operator: Any, args: Any) -> list[Any]:
    pairs = zip(operator._schema.arguments, args, strict=False)
    return [value for argument, value in pairs if argument.alias_info and argument.alias_info.is_write]


def results_of(operator: Any, args: Any, result: Any) -> list[Any] | None:
    """If this operator began a collective, wait for that and return the tensors that it wrote."""
    namespace, name = getattr(operator, "namespace", ""), operator.__name__
    if namespace == "_c10d_functional" and not name.startswith(("wait_tensor", "_wrap")):
        return [torch.ops._c10d_functional.wait_tensor(tensor) for tensor in tree_leaves(result)]
    if namespace not in _NAMESPACES or _operators().get(operator) in (None, "send", "put"):
        return None
    if namespace == "symm_mem":
        return _tensors([result, _written(operator, args)])
    _wait_for(result)
    return tree_leaves(args[0])
