"""Hooks that watch Dynamo in the real compile: graphs made and run, breaks, recompiles and suppressed errors."""

import functools
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

import torch
from torch._dynamo import convert_frame, guards, output_graph, symbolic_convert, utils
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compile_gate.system import debug_log
from compile_gate.torch_compat import frames, graph_hashes, graphs, stance
from compile_gate.torch_compat.patches import replace, tap

GRAPH_RANGE = "compile_gate::graph"
_TORCH_NAMESPACES = ("aten", "prims", "prim", "inductor", "mkldnn", "quantized")
_SCOPE, _SCOPED_NAME = r"\b[LG]\['(\w+)'\]", r"\1"
Position = tuple[int, int] | None
Topic = Literal["graphs", "breaks", "recompiles", "fallbacks", "shapes"]


@dataclass
class CompiledFrame:
    """One compile of a function.

    `original` is the function's own code. `running` is the code that runs in its place, which is the original if Dynamo
    gave up on the function.
    """

    original: CodeType
    running: CodeType
    runs: int = 0  # how often its graph ran


@dataclass(frozen=True)
class Symbol:
    """A size or an integer that was traced as dynamic.

    If it was specialized to a constant after all, `stack` leads to the line that did so. Otherwise `stack` is None.
    """

    name: str
    stack: list[frames.Frame] | None


@dataclass(frozen=True)
class Message:
    """A message that Dynamo logged, with the user's stack (outermost first) and the (pass, call) that was running."""

    text: str
    stack: list[frames.Frame]
    position: Position
    frame: CompiledFrame | None = None


@dataclass(frozen=True)
class Graph:
    """A summary of one graph that was compiled."""

    ops: int
    guards: int
    autotuned: bool
    cpp_wrapper: bool
    position: Position
    hash: str
    operators: tuple[tuple[str, graphs.NodeSource], ...]  # the name and source of each operator that returns a tensor
    dtypes: frozenset[str] = frozenset()  # the dtypes of those tensors
    frame: CompiledFrame | None = None


def _call_nodes(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """Return the call nodes of a graph and of its subgraphs."""
    parts = (part for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes if node.op.startswith("call_")]


def _is_custom_operator(target: Any) -> bool:
    """Whether this is a custom operator. The compile caches' keys name one, but do not cover its backward or fake."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0] not in _TORCH_NAMESPACES
    return isinstance(target, torch._ops.OpOverload) and target.namespace not in _TORCH_NAMESPACES


def _any_option_enabled(compiler: Any, *options: str) -> bool:
    """Whether one of these Inductor options is on, for this call of `torch.compile` or for the whole process."""
    settings: dict[str, Any] = getattr(compiler, "get_compiler_config", dict)() or {}
    return any(settings.get(option) or getattr(torch._inductor.config, option) for option in options)


def source_name(function: str) -> str:
    """Return a function's name as in its source, also for the part that Dynamo resumes after a graph break."""
    return re.sub(r"torch_dynamo_resume_in_|_at_\d+", "", function)


def _symbols(output: Any, fixed_at: dict[Any, list[frames.Frame]]) -> Iterator[Symbol]:
    """Yield the dynamic sizes and integers of a graph, without strides, storage offsets and internal symbols."""
    shapes = output.shape_env
    function = source_name(output.co_fields["co_name"])
    for symbol, sources in shapes.var_to_sources.items():
        for source in sources if symbol.is_integer else ():
            name = source.name() if callable(source.name) else source.name
            if not re.search(r"stride\(\)|storage_offset\(\)|\._base|<ephemeral", name):
                stack = fixed_at.get(symbol, []) if shapes.replace(symbol).is_number else None
                yield Symbol(f"{function}: {re.sub(_SCOPE, _SCOPED_NAME, name)}", stack)


def stop_caching_graphs(undo: ExitStack) -> None:
    """Turn off the graph caches of Inductor and AOTAutograd, until `undo` closes.

    This sets the slot that variables such as TORCHINDUCTOR_FX_GRAPH_CACHE fill, since it overrides any assignment.
    """
    configs: list[tuple[Any, tuple[str, ...]]] = [
        (torch._functorch.config, ("enable_autograd_cache", "enable_remote_autograd_cache")),
        (torch._inductor.config, ("fx_graph_cache", "fx_graph_remote_cache")),
    ]
    for config, names in configs:
        for name in names:
            replace(undo, config._config[name], "env_value_force", False)


class DynamoWatch:
    """A collector of what Dynamo does, until `undo` closes.

    The context that `while_compiling` returns is entered around each call of a compiler backend.
    """

    def __init__(self, undo: ExitStack, while_compiling: Callable[[], AbstractContextManager[None]]) -> None:
        self._undo = undo
        self.position: Position = None
        self.graphs: list[Graph] = []
        self.breaks: list[Message] = []
        self.recompiles: list[Message] = []
        self.limits: list[Message] = []
        self.suppressed: list[BaseException] = []
        self.symbols: list[Symbol] = []
        self._fixed_at: dict[Any, list[frames.Frame]] = {}
        self._frame: CompiledFrame | None = None
        self.nodes: dict[tuple[str, str], graphs.NodeSource] = {}
        self.traced_code: set[CodeType] = set()
        self.runs = 0
        self.runs_in_calls = 0
        self.optimized_runs = 0
        self.running: Graph | None = None
        self.ops_run = 0
        self.profiling = False
        self._faults: dict[Topic, Exception] = {}
        tap(undo, symbolic_convert.graph_break_log, self._on_break)
        tap(undo, convert_frame.graph_break_log, self._on_break)
        tap(undo, guards.recompiles_verbose_log, self._on_recompile)
        tap(undo, convert_frame.log, self._on_warning, logging.WARNING)
        replace(undo, guards, "is_recompiles_verbose_enabled", lambda: True)  # all failed guards, not just the first
        compile_graph = output_graph.OutputGraph.call_user_compiler

        def call_user_compiler(output: Any, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            described = []
            with self._listening("graphs"):
                nodes, compiler = _call_nodes(module), output.compiler_fn
                self.nodes |= {source.key: source for source in map(graphs.source_of, nodes)}
                self.traced_code.update(output.tracing_context.traced_code)
                if any(_is_custom_operator(node.target) for node in nodes):
                    # Caching stays off, because the backward compiles later. Kernels are still cached, by their source.
                    stop_caching_graphs(undo)
                autotuned = _any_option_enabled(compiler, "max_autotune", "max_autotune_gemm")
                cpp_wrapper, digest = _any_option_enabled(compiler, "cpp_wrapper"), graph_hashes.of_graph(module)
                contents = (graphs.tensor_operators(nodes), graphs.dtypes(nodes), self._frame)
                described.append(
                    Graph(len(nodes), len(output.guards), autotuned, cpp_wrapper, self.position, digest, *contents)
                )
            with while_compiling():
                compiled = compile_graph(output, module, *args, **kwargs)
            self.graphs += described
            with self._listening("shapes"):
                self.symbols += _symbols(output, self._fixed_at)
            # Control flow such as torch.cond traces itself with the backend "eager", also in eager mode.
            optimized = getattr(compiled, "__self__", compiled) is not module
            return self.counted(compiled, next(iter(described), None), optimized=optimized)

        replace(undo, output_graph.OutputGraph, "call_user_compiler", call_user_compiler)
        self._watch_frames(undo)
        self._watch_specialising(undo)

    def note_exported(self, module: torch.fx.GraphModule, settings: dict[str, Any]) -> None:
        """Add an exported graph to `graphs`, since it does not pass through Dynamo's backend hook."""
        autotuned = any(settings.get(option) for option in ("max_autotune", "max_autotune_gemm"))
        self.graphs.append(
            Graph(len(_call_nodes(module)), 0, autotuned, False, None, graph_hashes.of_graph(module), ())
        )

    def count_code_that_ignores_the_stance(self) -> None:
        """Count in `optimized_runs` each run of compiled code that ignores the stance `force_eager`.

        This is for an eager build, which must have no such runs.
        """

        def count() -> None:
            if self.position:
                self.optimized_runs += 1

        stance.report_compiled_runs(self._undo, count)

    def _watch_frames(self, undo: ExitStack) -> None:
        """Keep `_frame` set to the frame that Dynamo is compiling."""
        compile_frame = convert_frame._compile

        def watched(code: CodeType, *args: Any, **kwargs: Any) -> Any:
            outer, self._frame = self._frame, (frame := CompiledFrame(code, code))
            try:
                result = compile_frame(code, *args, **kwargs)
                with self._listening("breaks"):
                    frame.running = result.guarded_code.code if result.guarded_code else code
                return result
            finally:
                self._frame = outer
                self._fixed_at.clear()

        replace(undo, convert_frame, "_compile", watched)

    def _watch_specialising(self, undo: ExitStack) -> None:
        """Record the stack at which each dynamic symbol becomes a constant."""
        set_replacement = ShapeEnv._set_replacement

        def watched(shapes: Any, symbol: Any, *args: Any, **kwargs: Any) -> None:
            set_replacement(shapes, symbol, *args, **kwargs)
            with self._listening("shapes"):
                for replaced, value in shapes.replacements.items():
                    if replaced not in self._fixed_at and value.xreplace(shapes.replacements).is_number:
                        traced = torch._guards.TracingContext.extract_stack()
                        self._fixed_at[replaced] = [
                            *frames.live(),
                            *((frame.filename, frame.lineno or 0) for frame in traced),
                        ]

        replace(undo, ShapeEnv, "_set_replacement", watched)

    @contextmanager
    def _listening(self, topic: Topic) -> Iterator[None]:
        """Catch and store an error of the gate's hooks. Raised inside the compile, it would look like the user's."""
        try:
            yield
        except Exception as error:
            debug_log.note_error(f"listening to Dynamo for {topic}")
            self._faults.setdefault(topic, error)

    def require(self, topic: Topic) -> None:
        """Raise the first error that the hooks for this topic had, if any, since their records are then incomplete."""
        if topic in self._faults:
            raise self._faults[topic]

    @property
    def activity(self) -> int:
        """Return a count that rises whenever Dynamo compiles."""
        return len(self.graphs) + len(self.recompiles)

    def counted(self, compiled: Callable[..., Any], graph: Graph | None, *, optimized: bool) -> Callable[..., Any]:
        """Wrap a compiled graph so that its runs are counted, and marked for the profiler while `profiling` is set."""

        @functools.wraps(compiled, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            self.runs += 1
            if self.position:
                self.runs_in_calls += 1
                self.optimized_runs += optimized
            self.running = graph
            if graph and graph.frame:
                self.ops_run += graph.ops
                graph.frame.runs += 1
            try:
                if not self.profiling:
                    return compiled(*args, **kwargs)
                with torch._C._profiler._RecordFunctionFast(GRAPH_RANGE):
                    return compiled(*args, **kwargs)
            finally:
                self.running = None

        return run

    def _message(self, record: logging.LogRecord) -> Message:
        return Message(record.getMessage(), frames.live(), self.position)

    def _on_recompile(self, record: logging.LogRecord) -> None:
        with self._listening("recompiles"):
            self.recompiles.append(self._message(record))

    def _on_break(self, record: logging.LogRecord) -> None:
        with self._listening("breaks"):
            self.breaks.append(self._break(record))

    def _break(self, record: logging.LogRecord) -> Message:
        """Return a logged graph break as a `Message`, with the stack of the code that was being traced."""
        text = record.getMessage()
        error = sys.exc_info()[1]
        stack = getattr(error, "real_stack", None)
        if not stack and torch._guards.TracingContext.try_get():
            stack = torch._guards.TracingContext.extract_stack()
        traced = [(frame.filename, frame.lineno or 0) for frame in stack or ()] or frames.in_text(text)
        if "Explanation:" not in text and error is not None:
            text = f"{text}\n{error}"
        # A backend fails after the frame has been traced, when only the text says where its operator came from.
        traced = traced or frames.in_text(text.partition("Original traceback:")[2].partition("\n\n")[0])
        return Message(text, [*frames.live(), *traced], self.position, self._frame)

    def _on_warning(self, record: logging.LogRecord) -> None:
        """Record Dynamo's warnings that it reached a recompile limit or suppressed an error."""
        with self._listening("fallbacks"):
            if "hit config." in str(record.msg):
                self.limits.append(self._message(record))
            elif record.exc_info and record.exc_info[1] and "WON'T CONVERT" in str(record.msg):
                self.suppressed.append(record.exc_info[1])


def forget_compiled_code() -> None:
    torch._dynamo.reset()


def never_compile(function: Callable[..., Any]) -> None:
    """Make Dynamo skip a function, such as a hook that may be called in the middle of compiled code.

    Unlike `torch.compiler.disable`, this adds no wrapper.
    """
    torch._dynamo.eval_frame.skip_code(function.__code__)


def seconds_compiling() -> float:
    return float(utils.calculate_time_spent().get("total_wall_time", 0.0))


def trace_to(folder: str) -> None:
    """Write the structured compile log that tlparse reads, as TORCH_TRACE does."""
    logs = torch._logging._internal
    handler = logs.LazyTraceHandler(folder)
    handler.setFormatter(logs.TorchLogsFormatter(trace=True))
    logs.trace_log.handlers[:] = [handler]
    logs.trace_log.setLevel(logging.DEBUG)
