"""Loads a saved model in ONNX Runtime, and calls it with torch's tensors."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from compile_gate.onnx_runtime.signature import ModelSignature

CPU_PROVIDER = "CPUExecutionProvider"
Provider = str | tuple[str, dict[str, Any]]
_ONNX_BFLOAT16 = 16  # in `TensorProto.DataType`
_ERRORS_ONLY = 3  # a severity of ONNX Runtime's log


def name_of(provider: Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


def refusals() -> tuple[type[Exception], ...]:
    """Return the exceptions with which ONNX Runtime refuses to load or to run a model."""
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    return errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented, errors.RuntimeException


def require_available(providers: Sequence[Provider]) -> None:
    """Raise if this build of ONNX Runtime lacks a provider. It would only warn, and run the model on the CPU."""
    import onnxruntime

    available = onnxruntime.get_available_providers()
    for name in map(name_of, providers):
        if name not in available:
            raise RuntimeError(
                f"this build of ONNX Runtime has no {name}, but {', '.join(available)}. "
                'Install a build that has it, or choose with options={"providers": [...]}'
            )


def open_session(file: Path, providers: Sequence[Provider], profile: Path | None = None) -> Any:
    """Return an `InferenceSession` with as many threads as torch has. Raise if a provider does not start."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ERRORS_ONLY
    # Idle threads would go on spinning, and take the cores from the eager build that is timed in alternation.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile)
    session = onnxruntime.InferenceSession(file, options, providers=list(providers))
    session.disable_fallback()
    for name in map(name_of, providers):
        if name not in session.get_providers():
            raise RuntimeError(f"{name} did not start, so the model would run without it. The log says why")
    return session


def _as_input(value: Any) -> Any:
    """Return a tensor or a number as an `OrtValue` on the CPU."""
    from onnxruntime import OrtValue

    tensor = torch.as_tensor(value).detach().cpu().resolve_conj().contiguous()
    if tensor.is_complex():  # ONNX has a last dimension for the real and the imaginary part
        tensor = torch.view_as_real(tensor)
    if tensor.dtype is torch.bfloat16:  # numpy has no such dtype
        return OrtValue.ortvalue_from_numpy_with_onnx_type(tensor.view(torch.uint16).numpy(), _ONNX_BFLOAT16)
    return OrtValue.ortvalue_from_numpy(tensor.numpy())


def _as_output(value: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Return an `OrtValue` as a tensor on the device. Without a `dtype`, return it as a Python number."""
    if dtype is None:
        return value.numpy().item()
    if value.data_type() == "tensor(bfloat16)":
        tensor = torch.empty(value.shape(), dtype=torch.bfloat16, device="cpu")
        if tensor.numel():
            ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    else:
        tensor = torch.from_numpy(value.numpy())
    if dtype.is_complex:
        tensor = torch.view_as_complex(tensor)
    return tensor.to(device)


def as_function(session: Any, signature: ModelSignature, device: torch.device) -> Callable[..., Any]:
    """Return a function that takes and returns what the exported one does. Tensors pass through the CPU."""
    taken = {model_input.name for model_input in session.get_inputs()}
    output_names = [output.name for output in signature.outputs if output.name]

    def call(*args: Any, **kwargs: Any) -> Any:
        given = zip(signature.inputs, signature.leaves(args, kwargs), strict=True)
        feed = {model_input.name: _as_input(value) for model_input, value in given if model_input.name in taken}
        values = iter(session.run_with_ort_values(output_names, feed))
        leaves = []
        for output in signature.outputs:
            if output.name:
                leaves.append(_as_output(next(values), output.dtype, device))
            else:
                leaves.append(output.constant)
        return signature.output_structure.unflatten(leaves)

    return call


def load(signature: ModelSignature, providers: Sequence[Provider], device: torch.device) -> Callable[..., Any]:
    return as_function(open_session(signature.file, providers), signature, device)
