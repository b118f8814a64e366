"""Hooks around each collective that a process issues, and access to torch's fake process group."""

import functools
import importlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from compile_gate.torch_compat import hooks, operators

# Every collective ends in an operator of one of these namespaces. `c10d` gets eager collectives, the functional ones
# of graphs, and those of DDP's C++ reducer. `symm_mem` gets those on symmetric memory, which bypass the process group.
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
_RELEASE_WAIT_S = 0.002  # time for the thread that ran a collective to release its tensors


@dataclass(frozen=True)
class Collective:
    """One collective that a process issued."""

    kind: str
    size_bytes: int  # the size of its input or its output, whichever is larger
    group: Any  # None if the operator names no process group
    device_type: str | None  # None if it has no tensors


def simulate(world_size: int) -> None:
    """Make this process rank 0 of a fake process group, which exchanges no data."""
    hooks.require("fake_group")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


@functools.cache
def kind_of(name: str) -> str | None:
    """Return the kind of collective for an operator's name, such as "all_reduce" for `two_shot_all_reduce_`."""
    for kind, words in _KINDS.items():
        if re.search(f"(^|_)({words})(_|$)", name):
            return kind
    return None


@functools.cache
def _operators() -> dict[Any, str]:
    """Return each operator that communicates, with its kind. They are read from torch, since releases add some."""
    importlib.import_module("torch.distributed._symmetric_memory")  # it defines some operators in Python
    found = {}
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified_name.partition("::")
        if namespace not in _NAMESPACES:
            continue
        name, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name)
        operator = getattr(packet, overload or "default")
        kind = kind_of(name)
        if kind:
            found[operator] = kind
        elif any(argument.name == "process_group" for argument in operator._schema.arguments):
            found[operator] = name.strip("_")
    return found


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _size_bytes(value: Any) -> int:
    """Return the total size of the tensors in a value.

    A sparse tensor counts as if it were dense, so that its size is the same on every rank.
    """
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(value))


def _arguments_by_name(operator: Any, args: Any) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))


def _group(given: dict[str, Any]) -> Any:
    """Return the process group that an operator's arguments name, or None."""
    if "process_group" in given:
        return dist.ProcessGroup.unbox(given["process_group"])
    try:
        return torch._C._distributed_c10d._resolve_process_group(given["group_name"])
    except (KeyError, RuntimeError):  # the operator names a peer, or a group that only symmetric memory knows
        return None


def _symmetric_size_bytes(kind: str, given: dict[str, Any], group: Any) -> int:
    """Return the bytes that a `symm_mem` operator exchanges. Its weights and workspaces stay local and do not count."""
    if kind == "reduce_scatter" and "B" in given:  # fused with a matmul, whose product is scattered
        rows, columns = given["A"].shape[:-1].numel(), given["B"].shape[-1]
        dtype = given.get("out_dtype") or given["A"].dtype
        return int(rows * columns * dtype.itemsize)
    first = next(iter(given.values()))
    size = _size_bytes(given.get("local_input", first))
    if kind == "all_gather" and group is not None:
        return int(size * group.size())
    return size


def _describe_collective(kind: str, operator: Any, args: tuple[Any, ...]) -> Collective | None:
    """Return the `Collective` for an operator's call, or None for meta tensors, as while a graph is traced."""
    tensors = _tensors(args)
    if any(tensor.is_meta for tensor in tensors):
        return None
    given = _arguments_by_name(operator, args)
    group = _group(given)
    if kind == "barrier":
        size = 0
    elif operator.namespace == "symm_mem":
        size = _symmetric_size_bytes(kind, given, group)
    else:
        size = max(map(_size_bytes, args))
    device_type = None
    if tensors:
        device_type = tensors[0].device.type
    return Collective(kind, size, group, device_type)


@contextmanager
def _hook_collectives(before: Callable[[Collective], None], after: Callable[[Collective, Any], None]) -> Iterator[None]:
    """Call `before` and `after` around each collective.

    This registers kernels, so code still compiles meanwhile, unlike under a dispatch mode. A collective that is made of
    others, as some of `symm_mem` are, is reported once.
    """
    with ExitStack() as undo:
        hooks.install("collectives", undo, lambda changes: _register_kernels(changes, before, after))
        yield


def _register_kernels(
    undo: ExitStack, before: Callable[[Collective], None], after: Callable[[Collective, Any], None]
) -> None:
    key = torch._C.DispatchKey.BackendSelect
    busy_threads: set[int] = set()

    def kernel(kind: str, operator: Any) -> Callable[..., Any]:
        def heard(keys: Any, *args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            collective = None
            if thread not in busy_threads:
                with hooks.guard("collectives"):
                    collective = _describe_collective(kind, operator, args)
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

    libraries: dict[str, Any] = {}
    for namespace in _NAMESPACES:
        libraries[namespace] = torch.library.Library(namespace, "IMPL")
        undo.callback(libraries[namespace]._destroy)
    for operator, kind in _operators().items():
        libraries[operator.namespace].impl(operator, kernel(kind, operator), key.name, with_keyset=True)


def listening(hear: Callable[[Collective], None]) -> AbstractContextManager[None]:
    """Return a context in which `hear` is called before each collective begins."""
    return _hook_collectives(hear, lambda collective, result: None)


def one_at_a_time() -> AbstractContextManager[None]:
    """Return a context in which each collective ends before its caller goes on.

    A short sleep lets the thread that ran the collective release its tensors. Point-to-point operators are not awaited.
    """

    def wait(collective: Collective, result: Any) -> None:
        if collective.kind not in BETWEEN_TWO:
            _wait_for(result)
            time.sleep(_RELEASE_WAIT_S)

    return _hook_collectives(lambda collective: None, wait)


def _wait_for(result: Any) -> None:
    """Wait for each `Work` in an operator's result. A synchronous NCCL collective has none, and needs no wait."""
    for leaf in torch.utils._pytree.tree_leaves(result):
        if not isinstance(leaf, torch.ScriptObject):
            continue
        work = dist.Work.unbox(leaf)
        if work is not None:
            work.wait()


def _written_arguments(operator: Any, args: Any) -> list[Any]:
    """Return the arguments that an operator writes to, according to its schema."""
    pairs = zip(operator._schema.arguments, args, strict=False)
    return [value for argument, value in pairs if operators.is_written(argument)]


def results_of(operator: Any, args: Any, result: Any) -> list[Any] | None:
    """Wait for the collective that this operator began, and return the tensors that it wrote.

    Return None if the operator began no collective, or only sends.
    """
    namespace, name = getattr(operator, "namespace", ""), operator.__name__
    if namespace == "_c10d_functional" and not name.startswith(("wait_tensor", "_wrap")):
        return [torch.ops._c10d_functional.wait_tensor(tensor) for tensor in torch.utils._pytree.tree_leaves(result)]
    if namespace not in _NAMESPACES or _operators().get(operator) in (None, "send", "put"):
        return None
    if namespace == "symm_mem":
        return _tensors([result, _written_arguments(operator, args)])
    _wait_for(result)
    return torch.utils._pytree.tree_leaves(args[0])
