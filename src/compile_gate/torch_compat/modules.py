"""The tables inside an `nn.Module`."""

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
    """Parameters, buffers (persistent or not) and plain tensor attributes, without those of submodules."""
    tables = [*attribute_tables(module), *([module._parameters] if parallelism.shards_of(module) else [])]
    found = {name: value for table in tables for name, value in table.items() if _is_a_tensor(value)}
    return found | parallelism.shards_of(module)


def attribute_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Without a table of parameters that FSDP2 keeps changing."""
    names = ("_buffers",) if parallelism.shards_of(module) else ("_parameters", "_buffers")
    return [vars(module), *(vars(module).get(name, {}) for name in names if _plain(module))]


def _plain(module: nn.Module) -> bool:
    return not isinstance(module, (torch._dynamo.eval_frame.OptimizedModule, torch.jit.ScriptModule))


def hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return [vars(module)[name] for name in names if name in vars(module)]


def plain_name(path: str) -> str:
    return path.replace("._orig_mod", "")


def entry_point(module: nn.Module) -> str:
    """The attribute that a call of the module goes through before it reaches any compiled code."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


def called_in(frame: FrameType) -> nn.Module | None:
    """The module that this frame is calling, if it is such a frame. A compiler's graph is no part of the model."""
    module = frame.f_locals.get("self") if frame.f_code.co_name in ("_call_impl", "forward") else None
    is_models = isinstance(module, nn.Module) and not isinstance(module, torch.fx.GraphModule)
    return getattr(module, "_orig_mod", module) if is_models else None
