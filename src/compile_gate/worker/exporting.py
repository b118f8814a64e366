"""The builder of `compiler="aoti"`: export, compile ahead of time, save, and load."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compile_gate.declare import Call, DeclarationError, Workload
from compile_gate.torch_compat import packages
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.workload.driver import ExportError, WorkloadError
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

_LOADS = 3  # the quickest counts, since other cases compile meanwhile


def _as_module(holdings: WorkloadTensors, function: Callable[..., Any]) -> nn.Module:
    """Export takes only a module. The models that a function uses become its parts, so that their tensors are named."""
    if isinstance(function, nn.Module):
        return function
    holder: Any = nn.Module()
    holder.parts = nn.ModuleList(dict.fromkeys(module for path, module in holdings.named_modules() if not path))
    holder.forward = function
    module: nn.Module = holder
    return module


def _export(workload: Workload, holdings: WorkloadTensors, module: nn.Module) -> torch.export.ExportedProgram:
    def size(index: int) -> int:
        return sum(tensor.numel() for tensor in holdings.input_tensors(index).values())

    # The largest call is the example, since export takes a size of 1 to be fixed.
    example: Call = holdings.calls[max(range(len(holdings.calls)), key=size)]
    program = torch.export.export(module, example.args, example.kwargs, dynamic_shapes=workload.dynamic_shapes)
    for number, call in enumerate(holdings.calls, 1):
        try:
            packages.check_fit(program, example, call)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"call {number} does not fit the exported program: {error}") from None
    return program


def build(
    workload: Workload, compile_kwargs: dict[str, Any], observers: Observers, file: Path, *, reuse: bool
) -> Callable[..., Any]:
    """With `reuse`, the package that an earlier build saved in `file` will do."""
    if workload.grad:
        raise DeclarationError('Workload: compiler="aoti" is for inference, so it cannot have grad=True')
    holdings = WorkloadTensors(workload)
    module = _as_module(holdings, workload.fn)
    if not (reuse and file.exists()):
        settings = packages.settings_for(compile_kwargs)
        with torch.no_grad(), workload.context() if workload.context else nullcontext():
            try:
                program = _export(workload, holdings, module)
            except Exception as error:
                raise ExportError from error
            observers.dynamo.note_exported(program.graph_module, settings)
            try:
                packages.make(program, settings, file)
            except Exception as error:
                raise WorkloadError from error
    for _ in range(0 if reuse else _LOADS - 1):
        packages.load(file)
    model: Callable[..., Any] = packages.load(file)
    device = next((each.device for each in holdings.all_tensors() if each.is_cuda), torch.device("cpu"))
    packages.share_buffers(model, {name: each for name, each in module.named_buffers() if each.device == device})
    return model
