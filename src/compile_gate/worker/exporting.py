"""The builder for `compiler="aoti"`, which exports a workload, compiles it ahead of time, saves it and loads it."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compile_gate.declare import Call, DeclarationError, Workload
from compile_gate.schema.protocol import Prepare
from compile_gate.torch_compat import packages
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.suites import Case
from compile_gate.worker.values.recording import file_of
from compile_gate.worker.workload.driver import ExportError, WorkloadError
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

_LOADS = 3  # only the fastest load is reported, since other cases compile at the same time


def _as_module(workload_tensors: WorkloadTensors, function: Callable[..., Any]) -> nn.Module:
    """Return `function` as a module, since `torch.export` accepts only modules.

    The models that a plain function uses become submodules, so that their tensors have names.
    """
    if isinstance(function, nn.Module):
        return function
    holder: Any = nn.Module()
    models = [module for path, module in workload_tensors.named_modules() if not path]
    holder.parts = nn.ModuleList(dict.fromkeys(models))
    holder.forward = function
    module: nn.Module = holder
    return module


def _export(workload: Workload, workload_tensors: WorkloadTensors, module: nn.Module) -> torch.export.ExportedProgram:
    """Export the module, and raise `ValueError` if any call does not fit the exported program."""

    def size(index: int) -> int:
        return sum(tensor.numel() for tensor in workload_tensors.input_tensors(index).values())

    # The largest call is the example, since export treats a size of 1 as static.
    largest = max(range(len(workload_tensors.calls)), key=size)
    example: Call = workload_tensors.calls[largest]
    program = torch.export.export(module, example.args, example.kwargs, dynamic_shapes=workload.dynamic_shapes)
    for number, call in enumerate(workload_tensors.calls, 1):
        try:
            packages.check_fit(program, example, call)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"call {number} does not fit the exported program: {error}") from None
    return program


def build(case: Case, request: Prepare, workload: Workload, observers: Observers) -> Callable[..., Any]:
    """Export the workload, compile it into a package, and return the loaded model.

    A build that is only timed loads the package that an earlier build has saved.
    """
    file = file_of(Path(request.folder), request.variant).with_suffix(".pt2")
    reuse = not request.readings and not request.recorded
    if workload.grad:
        raise DeclarationError('Workload: compiler="aoti" is for inference, so it cannot have grad=True')
    workload_tensors = WorkloadTensors(workload)
    module = _as_module(workload_tensors, workload.fn)
    if not (reuse and file.exists()):
        settings = packages.settings_for(case.compile_kwargs)
        with torch.no_grad(), workload.context() if workload.context else nullcontext():
            try:
                program = _export(workload, workload_tensors, module)
            except Exception as error:
                raise ExportError from error
            observers.dynamo.note_exported(program.graph_module, settings)
            try:
                packages.make(program, settings, file)
            except Exception as error:
                raise WorkloadError from error
    if not reuse:
        for _ in range(_LOADS - 1):
            packages.load(file)
    model: Callable[..., Any] = packages.load(file)
    device = next((tensor.device for tensor in workload_tensors.all_tensors() if tensor.is_cuda), torch.device("cpu"))
    packages.share_buffers(model, {name: buffer for name, buffer in module.named_buffers() if buffer.device == device})
    return model
