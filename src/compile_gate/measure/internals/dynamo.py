"""Watching Dynamo during the real compile: graphs made and run, breaks, recompiles and swallowed errors."""

import functools
import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import convert_frame, guards, output_graph, symbolic_convert, utils

from compile_gate.measure import frames
from compile_gate.measure.internals.taps import tap

GRAPH_RANGE = "compile_gate::graph"
_OWN_NAMESPACES = ("aten", "prims", "prim", "inductor", "mkldnn", "quantized")
Position = tuple[int, int] | None


@dataclass(frozen=True)
class Message:
    """What Dynamo logged, the user's stack (outermost first), and the (pass, call) that was running."""

    text: str
    stack: list[frames.Frame]
    position: Position


@dataclass(frozen=True)
class Graph:
    ops: int
    guards: int
    autotuned: bool
    position: Position


def _nodes(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    parts = (part for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes if node.op.startswith("call_")]


def _hides_user_code(target: Any) -> bool:
    """Whether the compile caches' keys name this operation but do not cover its backward or its fake."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0] not in _OWN_NAMESPACES
    return isinstance(target, torch._ops.OpOverload) and target.namespace not in _OWN_NAMESPACES


def _autotunes(compiler: Any) -> bool:
    settings: dict[str, Any] = getattr(compiler, "get_compiler_config", dict)() or {}
    return any(
        settings.get(key) or getattr(torch._inductor.config, key) for key in ("max_autotune", "max_autotune_gemm")
    )


class Watch:
    def __init__(self, while_compiling: Callable[[], AbstractContextManager[None]]) -> None:
        self.position: Position = None
        self.graphs: list[Graph] = []
        self.breaks: list[Message] = []
        self.recompiles: list[Message] = []
        self.limits: list[Message] = []
        self.suppressed: list[BaseException] = []
        self.runs = 0
        self.runs_in_calls = 0
        self.optimized_runs = 0
        self.profiling = False
        self._undo = undo = ExitStack()
        undo.callback(tap(symbolic_convert.graph_break_log, self._on_break))
        undo.callback(tap(convert_frame.graph_break_log, self._on_break))
        undo.callback(tap(guards.recompiles_verbose_log, lambda record: self.recompiles.append(self._message(record))))
        undo.callback(tap(convert_frame.log, self._on_warning, logging.WARNING))
        self._replace(guards, "is_recompiles_verbose_enabled", lambda: True)  # all failed guards, not just the first
        compile_graph = output_graph.OutputGraph.call_user_compiler

        def call_user_compiler(output: Any, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            nodes = _nodes(module)
            if any(_hides_user_code(node.target) for node in nodes):
                # For good, since the backward compiles later. Kernels stay cached, by their source.
                self._replace(torch._functorch.config, "enable_autograd_cache", False)
                self._replace(torch._inductor.config, "fx_graph_cache", False)
            graph = Graph(len(nodes), len(output.guards), _autotunes(output.compiler_fn), self.position)
            with while_compiling():
                compiled = compile_graph(output, module, *args, **kwargs)
            self.graphs.append(graph)
            # Control flow such as torch.cond traces itself with the backend "eager", also in eager mode.
            return self._counted(compiled, optimized=getattr(compiled, "__self__", compiled) is not module)

        self._replace(output_graph.OutputGraph, "call_user_compiler", call_user_compiler)

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def close(self) -> None:
        """Leave torch as it was found."""
        self._undo.close()

    @property
    def activity(self) -> int:
        """Rises whenever Dynamo compiles."""
        return len(self.graphs) + len(self.recompiles)

    def _counted(self, compiled: Callable[..., Any], optimized: bool) -> Callable[..., Any]:
        @functools.wraps(compiled, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            self.runs += 1
            if self.position:
                self.runs_in_calls += 1
                self.optimized_runs += optimized
            if not self.profiling:
                return compiled(*args, **kwargs)
            with torch._C._profiler._RecordFunctionFast(GRAPH_RANGE):
                return compiled(*args, **kwargs)

        return run

    def _message(self, record: logging.LogRecord) -> Message:
        return Message(record.getMessage(), frames.live(), self.position)

    def _on_break(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        error = sys.exc_info()[1]
        stack = getattr(error, "real_stack", None)
        if not stack and torch._guards.TracingContext.try_get():
            stack = torch._guards.TracingContext.extract_stack()
        traced = [(frame.filename, frame.lineno or 0) for frame in stack or ()] or frames.in_text(text)
        if "Explanation:" not in text and error is not None:
            text = f"{text}\n{error}"
        # A backend fails once the frame is traced. Only the text still says where its operator came from.
        traced = traced or frames.in_text(text.partition("Original traceback:")[2].partition("\n\n")[0])
        self.breaks.append(Message(text, [*frames.live(), *traced], self.position))

    def _on_warning(self, record: logging.LogRecord) -> None:
        if "hit config." in str(record.msg):
            self.limits.append(self._message(record))
        elif record.exc_info and record.exc_info[1] and "WON'T CONVERT" in str(record.msg):
            self.suppressed.append(record.exc_info[1])


def forget_compiled_code() -> None:
    torch._dynamo.reset()


def seconds_compiling() -> float:
    return float(utils.calculate_time_spent().get("total_wall_time", 0.0))


def trace_to(folder: str) -> None:
    """Write the structured compile log that tlparse reads, as TORCH_TRACE does."""
    logs = torch._logging._internal
    handler = logs.LazyTraceHandler(folder)
    handler.setFormatter(logs.TorchLogsFormatter(trace=True))
    logs.trace_log.handlers[:] = [handler]
    logs.trace_log.setLevel(logging.DEBUG)
