"""The set of observers that is attached to one process."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch

from compile_gate.torch_compat import atomics, caches, dynamo, inductor, kernel_sources, packages
from compile_gate.torch_compat.cuda_graphs import Captures
from compile_gate.worker.observers import library_warnings
from compile_gate.worker.observers.collective_watch import CollectiveWatch, Places
from compile_gate.worker.observers.saved_model import SavedModel


class Observers:
    """All observers of a process, which listen from their creation until `undo` closes.

    The `read` functions in this folder turn what they collect into records. If `passive` is set, they do not reset
    torch's peak memory statistics, which the process may print. An observer whose hook fails collects nothing.
    """

    def __init__(
        self,
        undo: ExitStack,
        device: torch.device,
        while_compiling: Callable[[], AbstractContextManager[None]] = nullcontext,
        *,
        cold: bool = False,
        passive: bool = False,
    ) -> None:
        self.dynamo = dynamo.DynamoWatch(undo, while_compiling)
        self.packages = packages.watch(undo, self.dynamo)
        self.graph_notes = inductor.watch_cudagraphs(undo)
        self.code_hashes = inductor.watch_code(undo)
        self.atomic_kernels = atomics.watch(undo)
        self.buffer_sources = kernel_sources.watch(undo)
        inductor.remember_generated_modules(undo)
        self.cache_bypasses = caches.watch_bypasses(undo)
        self.captures = Captures(undo, device, sizing_pools=not passive)
        self.collectives = CollectiveWatch(undo, device, Places(self.dynamo, kernel_sources.Lines(self.buffer_sources)))
        self.warnings = library_warnings.listen(undo)
        self.saved_model: SavedModel | None = None  # set by the code that loads one
        self.cold = cold
        self.began_s = time.time()
        self.compile_s: float | None = None  # set by code that times the calls, in place of Dynamo's own figure

    @property
    def building(self) -> int:
        """A counter that rises whenever a graph is compiled or captured."""
        return self.dynamo.activity + self.captures.captures

    def count_graph_runs(self) -> Callable[[], int]:
        """Return a function that tells how many graphs have run since this call."""
        runs, replays = self.dynamo.runs, self.captures.replays
        # Dynamo's graphs count the same whether or not a CUDA graph replays them. Replays are counted only if no
        # Dynamo graph ran, which means that the CUDA graphs were captured by hand.
        return lambda: (self.dynamo.runs - runs) or (self.captures.replays - replays)
