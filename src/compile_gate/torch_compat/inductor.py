"""Hooks for Inductor: its settings, its autotuner, its generated code, and why it leaves work out of CUDA graphs."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from compile_gate.system import debug_log
from compile_gate.torch_compat import graph_hashes, hooks, logs
from compile_gate.torch_compat.patches import replace, tap

KERNEL_RANGE = "compile_gate::kernel::"
FOLDER = f"{Path(torch.__file__).parent / '_inductor'}{os.sep}"
# Inductor forgets its generated modules whenever it clears its caches: with `force_disable_caches`, on every compile.
_generated_modules: list[ModuleType] = []


def configure(compile_threads: int) -> None:
    """Set the number of compile threads unless the environment does, and stop remembering dynamic shapes."""
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ and hooks.works("compile_pool"):
        torch._inductor.config.compile_threads = compile_threads
    forget_shapes_between_runs()


def forget_shapes_between_runs() -> None:
    """Stop Dynamo from storing which shapes were dynamic, or a second run would recompile less than the first."""
    if hooks.works("remembered_shapes"):
        torch._dynamo.config.automatic_dynamic_local_pgo = False


def try_aligning_random_numbers(undo: ExitStack) -> bool:
    """Make compiled code draw its random numbers with eager's operators, and return whether that worked."""

    def align(changes: ExitStack) -> None:
        replace(changes, torch._inductor.config, "fallback_random", True)

    return hooks.install("aligned_random", undo, align)


def align_random_numbers(undo: ExitStack) -> None:
    """Make compiled code draw its random numbers with eager's operators, or raise `HookError`."""
    if not try_aligning_random_numbers(undo):
        raise hooks.HookError("aligned_random")


def option_names() -> list[str] | None:
    """Return the names of Inductor's options, or None if they cannot be read."""
    with hooks.guard("option_names"):
        return list(torch._inductor.list_options())
    return None


def has_cpp_compiler() -> bool:
    """Whether Inductor finds a C++ compiler. If it cannot be asked, the first compile will tell."""
    if not hooks.works("cpp_compiler"):
        return True
    try:
        return bool(torch._inductor.cpp_builder.get_cpp_compiler())
    except Exception:
        debug_log.note_error("looking for a C++ compiler")
        return False


def stop_compile_pool() -> None:
    """Shut down Inductor's compile processes, which would otherwise be starting or polling while calls are timed."""
    if hooks.works("compile_pool"):
        torch._inductor.config.compile_threads = 1
        torch._inductor.async_compile.shutdown_compile_workers()


def _within(context: Callable[[], AbstractContextManager[None]], function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that calls `function` inside a new `context`."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return wrapped


def around_code_generation(undo: ExitStack, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Generate and compile each graph's code inside `context`, until `undo` closes.

    Unlike Dynamo's call of the backend, this covers a backward graph, which is compiled when it first runs.
    """

    def wrap_compiler(changes: ExitStack) -> None:
        module = torch._inductor.compile_fx
        replace(changes, module, "fx_codegen_and_compile", _within(context, module.fx_codegen_and_compile))

    hooks.install("code_generation", undo, wrap_compiler)


def around_autotuning(undo: ExitStack, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run each of the autotuner's GPU benchmarks inside `context`, until `undo` closes.

    All configurations of one kernel are timed in one go, since entering `context` may mean a long wait.
    """

    def wrap_benchmarks(changes: ExitStack) -> None:
        benchmarker = torch._inductor.runtime.benchmarking.benchmarker
        autotuner = torch._inductor.runtime.triton_heuristics.CachingAutotuner
        replace(changes, benchmarker, "benchmark_gpu", _within(context, benchmarker.benchmark_gpu))
        replace(changes, autotuner, "benchmark_all_configs", _within(context, autotuner.benchmark_all_configs))

    hooks.install("autotuning", undo, wrap_benchmarks)


@contextmanager
def cpp_kernels_visible() -> Iterator[None]:
    """Show generated C++ kernels to the profiler. Inductor's own option for that would change the generated code."""

    def visible(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with torch._C._profiler._RecordFunctionFast(KERNEL_RANGE + name):
                return kernel(*args)

        return run

    modules: list[ModuleType] = []
    if hooks.works("cpp_kernels"):
        modules = [*torch._inductor.codecache.PyCodeCache.modules, *_generated_modules]
    with ExitStack() as undo:
        for module in dict.fromkeys(modules):
            for name, kernel in list(vars(module).items()):
                if name.startswith("cpp_") and callable(kernel):
                    replace(undo, module, name, visible(name, kernel))
        yield


def remember_generated_modules(undo: ExitStack) -> None:
    """Keep each module that Inductor generates for `cpp_kernels_visible`, until `undo` closes."""

    def wrap_loader(changes: ExitStack) -> None:
        cache = torch._inductor.codecache.PyCodeCache
        load = cache.load_by_key_path

        @functools.wraps(load)
        def load_and_remember(*args: Any, **kwargs: Any) -> ModuleType:
            module = load(*args, **kwargs)
            _generated_modules.append(module)
            return module

        changes.callback(_generated_modules.clear)
        replace(changes, cache, "load_by_key_path", staticmethod(load_and_remember))

    hooks.install("cpp_kernels", undo, wrap_loader)


def watch_sources(undo: ExitStack, hook: str, on_source: Callable[[str], None]) -> None:
    """Install a hook that passes on each graph's generated code, whether compiled or loaded from the cache."""

    def wrap_post_compile(changes: ExitStack) -> None:
        graph_type: Any = torch._inductor.output_code.CompiledFxGraph
        post_compile = graph_type.post_compile

        @functools.wraps(post_compile)
        def note(graph: Any, *args: Any, **kwargs: Any) -> None:
            with hooks.guard(hook):
                on_source(graph.source_code or "")
            post_compile(graph, *args, **kwargs)

        replace(changes, graph_type, "post_compile", note)

    hooks.install(hook, undo, wrap_post_compile)


def watch_code(undo: ExitStack) -> list[str]:
    """Return a list that gets the hash of each graph's generated code."""
    hashes: list[str] = []
    watch_sources(undo, "generated_code", lambda source: hashes.append(graph_hashes.of_code(source)))
    return hashes


@dataclass(frozen=True)
class GraphNote:
    """A skipped or partitioned CUDA graph, with torch's reason and any stack that it printed."""

    kind: str
    text: str


def cudagraph_loggers(*modules: ModuleType) -> list[logging.Logger]:
    """Return the loggers on which these modules write about CUDA graphs. Their names differ between versions."""
    loggers = []
    for module in modules:
        for name in ("cudagraphs_log", "perf_hint_log"):
            if hasattr(module, name):
                loggers.append(getattr(module, name))
    if not loggers:
        raise LookupError(f"{modules[0].__name__} has no log of CUDA graphs")
    return loggers


def watch_cudagraphs(undo: ExitStack) -> list[GraphNote]:
    """Return a list of CUDA graph skips and partitions, which fills as graphs are compiled or loaded, and run."""
    notes: list[GraphNote] = []
    hooks.install("cudagraph_logs", undo, lambda changes: _collect_graph_notes(changes, notes))
    return notes


def _collect_graph_notes(undo: ExitStack, notes: list[GraphNote]) -> None:
    partitions: list[str] = []
    graph_type: Any = torch._inductor.output_code.CompiledFxGraph
    create, post_compile = graph_type.__init__, graph_type.post_compile

    def on_skip(record: logging.LogRecord) -> None:
        with hooks.guard("cudagraph_logs"):
            text = record.getMessage()
            if logs.is_cudagraph_skip(text):
                notes.append(GraphNote("skip", text))

    def on_partition(record: logging.LogRecord) -> None:
        with hooks.guard("cudagraph_logs"):
            # Without CUDA graphs, Inductor calls the whole graph one partition, and lists every node.
            if torch._inductor.config.triton.cudagraphs:
                logs.add_partition(partitions, record.getMessage())

    @functools.wraps(create)
    def remember(graph: Any, *args: Any, **kwargs: Any) -> None:
        create(graph, *args, **kwargs)
        with hooks.guard("cudagraph_logs"):
            # Partitions are logged only while compiling. Kept on the graph, they are cached with it.
            graph.gate_partitions = list(partitions)
        partitions.clear()

    @functools.wraps(post_compile)
    def recall(graph: Any, *args: Any, **kwargs: Any) -> None:
        before = len(notes)
        post_compile(graph, *args, **kwargs)
        with hooks.guard("cudagraph_logs"):
            reasons = getattr(graph.cudagraph_info, "cudagraph_fail_reasons", None)
            if reasons and len(notes) == before and "cuda" in graph.device_types:  # some versions log no skip
                notes.extend(GraphNote("skip", reason) for reason in reasons)
            notes.extend(GraphNote("partition", text) for text in getattr(graph, "gate_partitions", ()))

    for logger in cudagraph_loggers(torch._inductor.cudagraph_utils):
        tap(undo, logger, on_skip)
    for logger in cudagraph_loggers(torch._inductor.scheduler, torch._inductor.utils):
        tap(undo, logger, on_partition)
    replace(undo, graph_type, "__init__", remember)
    replace(undo, graph_type, "post_compile", recall)
