"""What FSDP2, DDP and DTensor do to a model's parameters."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

# While a module computes, FSDP2 swaps gathered parameters in for its shards. These are its records of them, by name.
_sharded: Any = WeakIdKeyDictionary()


def _groups(module: Any) -> Iterator[Any]:
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        yield from getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])


def note_shards(modules: Iterable[nn.Module]) -> None:
    for record in (each for module in modules for group in _groups(module) for each in group.fsdp_params):
        place = record._module_info
        owners = zip((place.module, *place.shared_modules), (place.param_name, *place.shared_param_names), strict=True)
        for module, name in owners:
            _sharded.setdefault(module, {})[name] = record


def shards_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters that last, and that get the gradients."""
    return {name: record.sharded_param for name, record in _sharded.get(module, {}).items()}


def _records() -> Iterator[Any]:
    return (record for by_name in _sharded.values() for record in by_name.values())


def shard_ids() -> set[int]:
    return {id(record.sharded_param) for record in _records()}


def gathered_ids() -> set[int]:
    return {id(record._unsharded_param) for record in _records() if hasattr(record, "_unsharded_param")}


def compute_dtypes(modules: Iterable[nn.Module]) -> set[torch.dtype]:
    """Those of FSDP2's mixed precision, in which no tensor that lasts is kept."""
    policies = (group.mp_policy for module in modules for group in _groups(module))
    return {dtype for each in policies for dtype in (each.param_dtype, each.reduce_dtype) if dtype}


def widen(modules: Iterable[nn.Module], dtype: torch.dtype) -> None:
    """For good. They keep buffers in their parameters' dtype, so it takes their own code to change that."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            replicated: Any = module.to(dtype)
            replicated.__setstate__(replicated.__getstate__())  # this makes its buckets again
        elif any(_groups(module)) or any(isinstance(each, dtensor) for each in module.parameters(recurse=False)):
            module.to(dtype)
