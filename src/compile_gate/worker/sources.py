"""Conversion of a stack and a module into a `Source`, for both eager code and the nodes of a graph."""

import functools
import linecache
from collections.abc import Sequence
from types import FrameType

from torch import nn

from compile_gate.schema.sources import Source
from compile_gate.torch_compat import frames, modules
from compile_gate.torch_compat.graphs import NodeSource
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

_CODE_LENGTH = 120


def _code(frame: frames.Frame | None) -> str:
    """Return the text of the frame's source line, cut to `_CODE_LENGTH`."""
    if not frame:
        return ""
    return linecache.getline(*frame).strip()[:_CODE_LENGTH]


def _label(path: str, kind: str) -> str:
    return f"{path} ({kind})" if path else kind


def running(frame: FrameType | None) -> tuple[tuple[frames.Frame, ...], nn.Module | None]:
    """Return the lines of model code that lead to `frame`, outermost first, and the innermost running module."""
    stack = []
    module = None
    while frame is not None:
        if frames.is_model_code(frame.f_code.co_filename):
            stack.append((frame.f_code.co_filename, frame.f_lineno or 0))
        if module is None:
            module = modules.called_in(frame)
        frame = frame.f_back
    return tuple(reversed(stack)), module


class Sources:
    """A factory of `Source` records. It names modules by their path in the workload, so that all builds agree."""

    def __init__(self, workload_tensors: WorkloadTensors) -> None:
        self._paths = {id(module): path for path, module in reversed(workload_tensors.named_modules())}
        self._cached_source = functools.cache(self._source)

    def _source(self, stack: Sequence[frames.Frame], module: str) -> Source:
        """Return a `Source` for the user's innermost line, and for the library's line that it is calling, if any."""
        own = frames.own(stack)
        inside = None
        if stack and stack[-1] != own:
            inside = stack[-1]
        return Source(
            module=module,
            file=frames.relative(own[0]) if own else None,
            line=own[1] if own else None,
            code=_code(own),
            inside=frames.shorten(inside) if inside else "",
            inside_code=_code(inside),
        )

    def of(self, stack: tuple[frames.Frame, ...], module: nn.Module | None, node: NodeSource | None = None) -> Source:
        """Return the `Source` of the running code.

        `stack` and `module` are what Python is running. `node` is the node of a compiled graph that they called, if
        any.
        """
        label = ""
        if module is not None:
            label = _label(self._paths.get(id(module), ""), type(module).__name__)
        if node and node.module_kind:
            label = _label(self._paths.get(node.module_id, ""), node.module_kind)
        if node:
            stack += tuple(frame for frame in node.stack if frames.is_model_code(frame[0]))
        return self._cached_source(stack, label)
