"""Access to the private tables of an `nn.Module`: its parameters, buffers and hooks."""

from types import FrameType
from typing import Any

import torch
from torch import nn

from compile_gate.torch_compat import parallelism

# The attributes that every module has: its mode, and its tables of tensors, submodules and hooks.
BUILT_IN_ATTRIBUTES = frozenset(vars(nn.Module()))


def _is_a_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)  # `isinstance` would ask a proxy for its class, which may raise


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's parameters, buffers (persistent or not) and tensor attributes, without its submodules'."""
    shards = parallelism.shards_of(module)
    tables = attribute_tables(module)
    if shards:
        tables.append(module._parameters)
    found = {}
    for table in tables:
        found.update({name: value for name, value in table.items() if _is_a_tensor(value)})
    return found | shards


def attribute_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Return the dicts that hold a module's attributes, parameters and buffers.

    The parameters of a module that FSDP2 shards are left out, since FSDP2 keeps swapping them.
    """
    attributes = vars(module)
    if not _is_ordinary_module(module):
        return [attributes]
    buffers = attributes.get("_buffers", {})
    if parallelism.shards_of(module):
        return [attributes, buffers]
    return [attributes, attributes.get("_parameters", {}), buffers]


def _is_ordinary_module(module: nn.Module) -> bool:
    """Whether a module is neither a `torch.compile` wrapper nor a TorchScript module."""
    return not isinstance(module, (torch._dynamo.eval_frame.OptimizedModule, torch.jit.ScriptModule))


def hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """Return the dicts that hold a module's forward and backward hooks."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return [vars(module)[name] for name in names if name in vars(module)]


def plain_name(path: str) -> str:
    """Return a module's or parameter's path without the `._orig_mod` that `torch.compile` adds."""
    return path.replace("._orig_mod", "")


def entry_point(module: nn.Module) -> str:
    """Return the name of the attribute that a call of the module goes through before it reaches any compiled code."""
    if module._compiled_call_impl is None:
        return "forward"
    return "_compiled_call_impl"


def called_in(frame: FrameType) -> nn.Module | None:
    """Return the module whose call this frame runs, or None.

    A `GraphModule` gives None, since a compiler's graph is not part of the model.
    """
    if frame.f_code.co_name not in ("_call_impl", "forward"):
        return None
    module = frame.f_locals.get("self")
    if not isinstance(module, nn.Module) or isinstance(module, torch.fx.GraphModule):
        return None
    return getattr(module, "_orig_mod", module)
