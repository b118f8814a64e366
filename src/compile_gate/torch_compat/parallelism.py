"""Access to the parameters of models that use FSDP2, DDP or DTensor."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from compile_gate.torch_compat import hooks

# While a module computes, FSDP2 swaps gathered parameters in for its shards. This holds FSDP2's record of
# each parameter, by module and then by name.
_sharded: Any = WeakIdKeyDictionary()


def _fsdp_groups(module: Any) -> list[Any]:
    """Return a module's FSDP2 parameter groups, if it has any."""
    fsdp_type = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if not issubclass(type(module), fsdp_type) and not hasattr(type(module), "_get_fsdp_state"):
        return []
    with hooks.guard("fsdp"):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return [group for group in groups if group]
    return []


def _note_shard(record: Any) -> None:
    """Remember FSDP2's record of a parameter, under each module that has the parameter."""
    info = record._module_info
    owners = (info.module, *info.shared_modules)
    names = (info.param_name, *info.shared_param_names)
    for owner, name in zip(owners, names, strict=True):
        _sharded.setdefault(owner, {})[name] = record


def note_shards(modules: Iterable[nn.Module]) -> None:
    """Remember the parameters that FSDP2 shards in these modules, for the other functions of this file."""
    for module in modules:
        for group in _fsdp_groups(module):
            with hooks.guard("fsdp"):
                for record in group.fsdp_params:
                    _note_shard(record)


def shards_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's sharded parameters by name. Unlike the gathered ones, they persist and get the gradients."""
    return {name: record.sharded_param for name, record in _sharded.get(module, {}).items()}


def _fsdp_records() -> Iterator[Any]:
    for by_name in _sharded.values():
        yield from by_name.values()


def shard_ids() -> set[int]:
    """Return the `id` of each sharded parameter."""
    return {id(record.sharded_param) for record in _fsdp_records()}


def gathered_ids() -> set[int]:
    """Return the `id` of each unsharded parameter that FSDP2 has made."""
    return {id(record._unsharded_param) for record in _fsdp_records() if hasattr(record, "_unsharded_param")}


def compute_dtypes(modules: Iterable[nn.Module]) -> set[torch.dtype]:
    """Return the dtypes of FSDP2's mixed precision, which no persistent tensor shows."""
    dtypes = set()
    for module in modules:
        for group in _fsdp_groups(module):
            with hooks.guard("fsdp"):
                dtypes |= {group.mp_policy.param_dtype, group.mp_policy.reduce_dtype}
    return dtypes - {None}


def widen(modules: Iterable[nn.Module], dtype: torch.dtype) -> None:
    """Convert DDP, FSDP2 and DTensor modules to a wider dtype, permanently.

    They keep internal buffers in their parameters' dtype, so the conversion must go through their own code.
    """
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            replicated: Any = module.to(dtype)
            replicated.__setstate__(replicated.__getstate__())  # this rebuilds DDP's gradient buckets
        elif _fsdp_groups(module) or any(isinstance(param, dtensor) for param in module.parameters(recurse=False)):
            module.to(dtype)
