"""Hooks for Inductor: its settings, its autotuner, its generated code, and why it leaves work out of CUDA graphs."""

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch._inductor import async_compile, codecache, config, cpp_builder, cudagraph_utils, output_code, scheduler
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from compile_gate.system import debug_log
from compile_gate.torch_compat import graph_hashes
from compile_gate.torch_compat.patches import replace, tap

KERNEL_RANGE = "compile_gate::kernel::"
# Inductor forgets its generated modules whenever it clears its caches: with `force_disable_caches`, on every compile.
_generated_modules: list[ModuleType] = []


def configure(compile_threads: int) -> None:
    """Set the number of compile threads unless the environment does, and stop remembering dynamic shapes."""
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        config.compile_threads = compile_threads
    forget_shapes_between_runs()


def forget_shapes_between_runs() -> None:
    """Stop Dynamo from storing which shapes were dynamic, or a second run would recompile less than the first."""
    torch._dynamo.config.automatic_dynamic_local_pgo = False


def align_random_numbers(undo: ExitStack) -> None:
    """Make compiled code draw its random numbers with eager's operators."""
    replace(undo, config, "fallback_random", True)


def option_names() -> list[str]:
    return list(torch._inductor.list_options())


def has_cpp_compiler() -> bool:
    try:
        return bool(cpp_builder.get_cpp_compiler())
    except Exception:
        debug_log.note_error("looking for a C++ compiler")
        return False


def stop_compile_pool() -> None:
    """Shut down Inductor's compile processes, which would otherwise be starting or polling while calls are timed."""
    config.compile_threads = 1
    async_compile.shutdown_compile_workers()


def around_autotuning(undo: ExitStack, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run each of the autotuner's GPU benchmarks inside `context`, until `undo` closes.

    All configurations of one kernel are timed in one go, since entering `context` may mean a long wait.
    """

    def within_context(benchmark: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with context():
                return benchmark(*args, **kwargs)

        return wrapped

    for owner, name in ((benchmarker, "benchmark_gpu"), (CachingAutotuner, "benchmark_all_configs")):
        replace(undo, owner, name, within_context(getattr(owner, name)))


@contextmanager
def cpp_kernels_visible() -> Iterator[None]:
    """Show generated C++ kernels to the profiler. Inductor's own option for that would change the generated code."""

    def visible(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with torch._C._profiler._RecordFunctionFast(KERNEL_RANGE + name):
                return kernel(*args)

        return run

    kernels = {
        (id(module), name): (vars(module), name, kernel)
        for module in (*codecache.PyCodeCache.modules, *_generated_modules)
        for name, kernel in vars(module).items()
        if name.startswith("cpp_") and callable(kernel)
    }.values()
    for table, name, kernel in kernels:
        table[name] = visible(name, kernel)
    try:
        yield
    finally:
        for table, name, kernel in kernels:
            table[name] = kernel


def _remember_generated_modules(undo: ExitStack) -> None:
    load = codecache.PyCodeCache.load_by_key_path

    @functools.wraps(load)
    def load_and_remember(*args: Any, **kwargs: Any) -> ModuleType:
        module = load(*args, **kwargs)
        _generated_modules.append(module)
        return module

    undo.callback(_generated_modules.clear)
    replace(undo, codecache.PyCodeCache, "load_by_key_path", staticmethod(load_and_remember))


def watch_code(undo: ExitStack) -> list[str]:
    """Return a list that gets the hash of each graph's generated code, whether compiled or loaded from the cache."""
    hashes: list[str] = []
    graph_type: Any = output_code.CompiledFxGraph
    post_compile = graph_type.post_compile

    @functools.wraps(post_compile)
    def note(graph: Any, *args: Any, **kwargs: Any) -> None:
        hashes.append(graph_hashes.of_code(graph.source_code or ""))
        post_compile(graph, *args, **kwargs)

    replace(undo, graph_type, "post_compile", note)
    _remember_generated_modules(undo)
    return hashes


@dataclass(frozen=True)
class GraphNote:
    """A skipped or partitioned CUDA graph, with torch's reason and any stack that it printed."""

    kind: str
    text: str


def watch_cudagraphs(undo: ExitStack) -> list[GraphNote]:
    """Return a list of CUDA graph skips and partitions, which fills as graphs are compiled or loaded, and run."""
    notes: list[GraphNote] = []
    partitions: list[str] = []

    def on_skip(record: logging.LogRecord) -> None:
        if "skipping cudagraph" in (text := record.getMessage()):
            notes.append(GraphNote("skip", text))

    def on_partition(record: logging.LogRecord) -> None:
        text = record.getMessage()
        if not config.triton.cudagraphs:
            return  # Inductor then calls the whole graph one partition, and lists every node
        if reason := re.search(r"reason=(.*?), ir=|cudagraph partition due to (.*)", text, re.DOTALL):
            partitions.append(reason[1] or reason[2])
        elif partitions and text.startswith(" " * 9):
            partitions[-1] += f"\n{text}"

    # The loggers' names have changed between versions.
    for module, listen in (
        (cudagraph_utils, on_skip),
        (scheduler, on_partition),
        (torch._inductor.utils, on_partition),
    ):
        for name in ("cudagraphs_log", "perf_hint_log"):
            if logger := vars(module).get(name):
                tap(undo, logger, listen)
    graph_type: Any = output_code.CompiledFxGraph
    create, post_compile = graph_type.__init__, graph_type.post_compile

    @functools.wraps(create)
    def remember(graph: Any, *args: Any, **kwargs: Any) -> None:
        create(graph, *args, **kwargs)
        # Partitions are logged only while compiling. Kept on the graph, they are cached with it.
        graph.gate_partitions = list(partitions)
        partitions.clear()

    @functools.wraps(post_compile)
    def recall(graph: Any, *args: Any, **kwargs: Any) -> None:
        before = len(notes)
        post_compile(graph, *args, **kwargs)
        reasons = getattr(graph.cudagraph_info, "cudagraph_fail_reasons", None)
        if reasons and len(notes) == before and "cuda" in graph.device_types:  # some versions log no skip
            notes.extend(GraphNote("skip", reason) for reason in reasons)
        notes.extend(GraphNote("partition", text) for text in getattr(graph, "gate_partitions", ()))

    replace(undo, graph_type, "__init__", remember)
    replace(undo, graph_type, "post_compile", recall)
    return notes
