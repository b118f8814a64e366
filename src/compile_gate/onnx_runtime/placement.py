"""Reads from ONNX Runtime's profile which nodes a call runs, and on which provider."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compile_gate import Call
from compile_gate.onnx_runtime import sessions
from compile_gate.onnx_runtime.signature import ModelSignature
from compile_gate.plugins import RuntimeFallback, Stack

_MAX_DIMENSIONS = 8  # a tensor of integers that is no longer than this is taken for a shape


@dataclass(frozen=True)
class NodeRun:
    """One run of a node of the graph, as ONNX Runtime has optimized it."""

    name: str
    operator: str
    provider: str
    is_about_shapes: bool


def _is_about_shapes(arguments: Mapping[str, Any]) -> bool:
    """Whether a node only reads or computes sizes. ONNX Runtime keeps those on the CPU on purpose."""
    if arguments["op_name"] in ("Shape", "Size"):
        return True
    values = [*arguments.get("input_type_shape", ()), *arguments.get("output_type_shape", ())]
    forms = [form for value in values for form in value.items()]
    return bool(forms) and all(
        dtype in ("int64", "bool") and len(shape) <= 1 and math.prod(shape) <= _MAX_DIMENSIONS for dtype, shape in forms
    )


def nodes_of_a_call(signature: ModelSignature, providers: Sequence[sessions.Provider], call: Call) -> list[NodeRun]:
    """Make one call under ONNX Runtime's profiler, and return the nodes that ran."""
    session = sessions.open_session(signature.file, providers, profile=signature.file.with_name("profile"))
    sessions.as_function(session, signature, torch.device("cpu"))(*call.args, **call.kwargs)
    events = json.loads(Path(session.end_profiling()).read_bytes())
    return [
        NodeRun(
            name=event["name"].removesuffix("_kernel_time"),
            operator=event["args"]["op_name"],
            provider=event["args"]["provider"],
            is_about_shapes=_is_about_shapes(event["args"]),
        )
        for event in events
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time")
    ]


def counts(nodes: Sequence[NodeRun]) -> dict[str, float]:
    """Return how often each operator ran. A provider such as TensorRT names each of its subgraphs with a hash."""
    return dict(sorted(Counter(re.sub(r"(_\d+)+$", "", node.operator) for node in nodes).items()))


def stack_of(text: str, stacks: Mapping[str, Stack]) -> Stack:
    """Return the stack of the first node that a text names. A fused node has the name of a part within its own."""
    return next((stacks[word] for word in re.findall(r"\w+", text) if word in stacks), ())


def fallbacks(
    nodes: Sequence[NodeRun], providers: Sequence[sessions.Provider], stacks: Mapping[str, Stack]
) -> list[RuntimeFallback]:
    """Return the nodes that ran on the CPU although another provider comes first."""
    if sessions.name_of(providers[0]) == sessions.CPU_PROVIDER:
        return []
    return [
        RuntimeFallback(node.operator, "the CPU", stack_of(node.name, stacks))
        for node in nodes
        if node.provider == sessions.CPU_PROVIDER and not node.is_about_shapes
    ]
