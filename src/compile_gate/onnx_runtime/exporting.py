"""Runs `torch.onnx.export`, and finds the user's lines in its graph and in its errors."""

import re
import traceback
from typing import Any

import torch

from compile_gate.plugins import BuildContext, ExportError, Stack

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def _stack_in(stack_trace: str) -> Stack:
    return [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]


def _causes(error: BaseException) -> list[BaseException]:
    """Return an exception and those that it was raised from, the first cause last."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    return causes


def _untranslated_node(causes: list[BaseException]) -> torch.fx.Node | None:
    """Return the node that the exporter was translating. Its error names the node, and does not hold it."""
    for cause in reversed(causes):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            node = frame.f_locals.get("node")
            if isinstance(node, torch.fx.Node) and node.meta.get("stack_trace"):
                return node
    return None


def export(context: BuildContext, opset_version: int | None) -> Any:
    """Return the `ONNXProgram` of the workload, or raise `ExportError`."""
    import onnxscript  # noqa: F401  # the exporter needs it, and this import puts its version into the baseline

    try:
        return torch.onnx.export(
            context.module,
            context.example.args,
            kwargs=context.example.kwargs,
            dynamic_shapes=context.workload.dynamic_shapes,
            opset_version=opset_version,
            dynamo=True,
            verbose=False,
        )
    except Exception as error:
        causes = _causes(error)
        if type(error).__name__ != "ConversionError":  # tracing failed, and the exporter wraps that error in advice
            raise ExportError from causes[min(1, len(causes) - 1)]
        node = _untranslated_node(causes)
        if any("translating node return" in str(cause) for cause in causes):
            raise ExportError(
                "The outputs cannot be translated to ONNX. Return tensors, and no Python constants."
            ) from error
        if node is None:
            raise ExportError(f"The graph cannot be translated to ONNX: {causes[-1]}") from error
        message = f"`{node.target}` cannot be translated to ONNX: {causes[-1]}"
        raise ExportError(message, _stack_in(node.meta["stack_trace"])) from error


def stacks_by_node(onnx_program: Any) -> dict[str, Stack]:
    """Return the stack that each node of the ONNX graph came from, by the node's name."""
    stacks = {}
    for node in onnx_program.model.graph.all_nodes():
        stack = _stack_in(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
        if stack and node.name:
            stacks[node.name] = stack
    return stacks
