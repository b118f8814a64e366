"""Exports a workload to ONNX, and hands the gate a model that runs in ONNX Runtime."""

import importlib.util
from functools import partial
from typing import Any

from compile_gate.onnx_runtime import exporting, placement, sessions
from compile_gate.onnx_runtime.signature import ModelSignature
from compile_gate.plugins import BuildContext, BuiltModel, DeclarationError, ExportError

_OPTIONS = ("providers", "opset_version")
_SIGNATURE_FILE = "signature.pickle"
_DEFAULT_PROVIDERS = {"cpu": sessions.CPU_PROVIDER, "cuda": "CUDAExecutionProvider"}


def _is_provider(value: object) -> bool:
    """Whether a value names a provider as `InferenceSession` takes it: a name, or a name and its options."""
    if isinstance(value, tuple) and len(value) == 2:
        return isinstance(value[0], str) and isinstance(value[1], dict)
    return isinstance(value, str)


def _options(context: BuildContext) -> dict[str, Any]:
    """Return the case's options with their defaults. Raise `DeclarationError` for settings that ONNX does not have."""
    if "mode" in context.settings:
        raise DeclarationError('case: compiler="onnx" takes no mode')
    defaults = {"providers": [_DEFAULT_PROVIDERS[context.device.type]], "opset_version": None}
    options = defaults | dict(context.settings.get("options", {}))
    for name in options.keys() - set(_OPTIONS):
        raise DeclarationError(f'case: compiler="onnx" takes the options {" and ".join(_OPTIONS)}, not {name!r}')
    providers = options["providers"]
    if not isinstance(providers, list) or not providers or not all(map(_is_provider, providers)):
        raise DeclarationError('case: providers is a list, such as ["CUDAExecutionProvider"]')
    if not isinstance(options["opset_version"], int | None):
        raise DeclarationError("case: opset_version is a whole number")
    return options


def build(context: BuildContext) -> BuiltModel:
    """Export the workload and save it, unless an earlier build has done that."""
    options = _options(context)
    for package in ("onnxruntime", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f'{package} is missing. Install the gate with its extra "onnx" or "onnx-gpu"')
    providers = options["providers"]
    sessions.require_available(providers)
    if context.earlier_folder and (context.earlier_folder / _SIGNATURE_FILE).exists():
        signature = ModelSignature.read(context.earlier_folder / _SIGNATURE_FILE)
        return BuiltModel(partial(sessions.load, signature, providers, context.device))
    folder = context.folder
    onnx_program = exporting.export(context, options["opset_version"])
    onnx_program.save(folder / "model.onnx")
    files = sorted(folder.iterdir())
    signature = ModelSignature.of(onnx_program, context.example, folder / "model.onnx")
    signature.write(folder / _SIGNATURE_FILE)
    stacks = exporting.stacks_by_node(onnx_program)
    try:
        nodes = placement.nodes_of_a_call(signature, providers, context.example)
    except sessions.refusals() as error:
        raise ExportError(f"ONNX Runtime refuses the model: {error}", placement.stack_of(str(error), stacks)) from None
    return BuiltModel(
        partial(sessions.load, signature, providers, context.device),
        files=files,
        program=onnx_program.exported_program,
        check_call=signature.check_call,
        nodes=placement.counts(nodes),
        fallbacks=placement.fallbacks(nodes, providers, stacks),
    )
