"""All observers of one process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch

from compile_gate.torch_compat import caches, dynamo, inductor, kernel_sources, packages
from compile_gate.worker.observers import library_warnings
from compile_gate.worker.observers.captures import Captures
from compile_gate.worker.observers.collective_watch import CollectiveWatch, Places


class Observers:
    """They listen from now until `undo` closes. The `read` functions beside this file turn their notes into records.

    If `passive`, they leave torch's count of peak memory alone, which the process may print.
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
        self.buffer_sources = kernel_sources.watch(undo)
        self.cache_bypasses = caches.watch_bypasses(undo)
        self.captures = Captures(undo, device, sizing_pools=not passive)
        self.collectives = CollectiveWatch(undo, device, Places(self.dynamo, kernel_sources.Lines(self.buffer_sources)))
        self.warnings = library_warnings.listen(undo)
        self.cold = cold
        self.compile_s: float | None = None  # whoever times the calls may know this better than Dynamo does

    @property
    def building(self) -> int:
        """Rises whenever a graph is compiled or captured."""
        return self.dynamo.activity + self.captures.captures

    def count_graph_runs(self) -> Callable[[], int]:
        """Returns a function that says how many graphs have run since this call."""
        runs, replays = self.dynamo.runs, self.captures.replays
        # Dynamo's graphs count the same whether or not a CUDA graph replays them. Replays alone were captured by hand.
        return lambda: (self.dynamo.runs - runs) or (self.captures.replays - replays)
