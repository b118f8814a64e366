"""The builder for `compiler="aoti"`, which exports a workload and compiles it into a package."""

from typing import Any

import torch

from compile_gate.plugins import BuildContext, BuiltModel, ExportError
from compile_gate.torch_compat import packages
from compile_gate.worker.workload.driver import WorkloadError
from compile_gate.worker.workload.workload_tensors import WorkloadTensors


def _export(context: BuildContext) -> torch.export.ExportedProgram:
    example = context.example
    try:
        return torch.export.export(
            context.module, example.args, example.kwargs, dynamic_shapes=context.workload.dynamic_shapes
        )
    except Exception as error:
        raise ExportError from error


def build(context: BuildContext) -> BuiltModel:
    """Export the workload and compile it into a package, unless an earlier build has done that."""
    file = (context.earlier_folder or context.folder) / "model.pt2"
    program = None
    if not context.earlier_folder:
        settings = packages.settings_for(context.settings)
        program = _export(context)
        try:
            packages.make(program, settings, file)
        except Exception as error:
            raise WorkloadError from error
    tensors = WorkloadTensors(context.workload).all_tensors()
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    buffers = {name: buffer for name, buffer in context.module.named_buffers() if buffer.device == device}

    def load() -> Any:
        model = packages.load(file)
        packages.share_buffers(model, buffers)
        return model

    return BuiltModel(load, files=[file], program=program)
