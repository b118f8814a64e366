"""Hooks on the capture and replay of CUDA graphs, and on the allocator's statistics."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from compile_gate.torch_compat import frames, hooks
from compile_gate.torch_compat.patches import replace

_BENCHMARKING_FILES = ("_inductor/runtime/benchmarking.py", "triton/testing.py")
_TREES = "torch._inductor.cudagraph_trees"


def requested_bytes(which: str) -> int:
    """Return a statistic of the CUDA bytes that tensors requested: "current", "peak" or "allocated".

    The allocator's own sizes are rounded up, by amounts that depend on the blocks it has cached.
    """
    return int(torch.cuda.memory_stats_as_nested_dict().get("requested_bytes", {}).get("all", {}).get(which, 0))


def held_peak_bytes() -> int:
    """Return the peak of the CUDA bytes that tensors requested, less what was freed but waited for another stream.

    How long such a block waits depends on how busy the GPU is. The allocator counts it as active, and not as allocated.
    """
    statistics = torch.cuda.memory_stats()
    waiting = statistics.get("active_bytes.all.peak", 0) - statistics.get("allocated_bytes.all.peak", 0)
    return requested_bytes("peak") - int(waiting)


def live_bytes(device: torch.device) -> int:
    """Return the bytes that live CUDA tensors hold.

    If another stream has used a freed tensor, the allocator counts it until the next allocation, so this makes one.
    """
    torch.cuda.synchronize(device)
    torch.empty(1, device=device)
    return requested_bytes("current")


def _is_benchmarking() -> bool:
    """Whether an autotuner is running, which may time a kernel in a graph of its own if the cache is cold."""
    return any(file.endswith(_BENCHMARKING_FILES) for file, _ in frames.live())


class Captures:
    """An observer that counts CUDA graph captures and replays, torch's or the user's, and sizes their pools.

    A replay allocates nothing, and a pool's reserved size depends on what autotuning left in it. What the graph really
    needs is allocated while it is captured, so it is measured then.
    """

    def __init__(self, undo: ExitStack, device: torch.device, *, sizing_pools: bool = True) -> None:
        self._sizing_pools = sizing_pools
        self.replays = 0
        self.captures = 0
        # A graph counts as recorded once it is replayed, which leaves out the empty one that holds Inductor's pool.
        self.recorded = 0
        self._not_replayed: set[int] = set()  # by id
        # Inductor has one manager for each device, and in it one id for each graph and each choice of its shapes.
        self._ids_by_manager: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()
        self._start: dict[object, int] = {}
        self._need: dict[object, int] = {}
        self._allocated_at_begin = 0
        if device.type == "cuda":
            hooks.install("cuda_graphs", undo, self._patch)

    def _was_recorded_before(self) -> bool:
        """Whether Inductor is recording a graph that it has already recorded for the same shapes.

        It does so whenever a static input has moved, such as the cache that each `generate()` makes. How often that
        happens is up to the allocator. The hook only reads the stack: with torch 2.11, importing Inductor's module
        would bind its CUDA graphs to this thread.
        """
        if _TREES not in sys.modules or not hooks.works("graph_recordings"):
            return False
        with hooks.guard("graph_recordings"):
            record = sys.modules[_TREES].CUDAGraphTreeManager.record_function
            for frame, _ in traceback.walk_stack(sys._getframe(1)):
                if frame.f_code is record.__code__:
                    known = self._ids_by_manager.setdefault(frame.f_locals["self"], set())
                    function_id = frame.f_locals["function_id"]
                    is_known = function_id in known
                    known.add(function_id)
                    return is_known
        return False

    def _patch(self, undo: ExitStack) -> None:
        """Replace the methods that capture and replay a CUDA graph, until `undo` closes."""
        graph_type: Any = torch.cuda.CUDAGraph
        begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

        @functools.wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            self.captures += 1
            self._allocated_at_begin = requested_bytes("current")
            if self._sizing_pools:
                torch.cuda.reset_peak_memory_stats()
            begin(graph, *args, **kwargs)

        @functools.wraps(end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
            end(graph, *args, **kwargs)
            self._not_replayed.discard(id(graph))  # an earlier graph may have had this id
            if not _is_benchmarking() and not self._was_recorded_before():
                self._not_replayed.add(id(graph))
            pool = tuple(graph.pool())
            # Graphs of one call, such as a forward and its backward, add up in their pool.
            start = self._start.setdefault(pool, self._allocated_at_begin)
            self._need[pool] = max(self._need.get(pool, 0), requested_bytes("peak") - start)

        @functools.wraps(replay)
        def counted_replay(graph: Any) -> None:
            self.replays += 1
            if id(graph) in self._not_replayed:
                self._not_replayed.remove(id(graph))
                self.recorded += 1
            replay(graph)

        replace(undo, graph_type, "capture_begin", capture_begin)
        replace(undo, graph_type, "capture_end", capture_end)
        replace(undo, graph_type, "replay", counted_replay)

    def next_call(self) -> None:
        """Start a new call, whose graphs are sized separately from those of earlier calls."""
        self._start.clear()

    @property
    def activity(self) -> int:
        """A counter that rises with every capture and replay."""
        return self.replays + self.captures

    @property
    def pool_bytes(self) -> int:
        """The memory that the captured graphs need, summed over their pools."""
        return sum(self._need.values())


def follow_graphs(
    undo: ExitStack, *, began: Callable[[Any], None], ending: Callable[[], None], replaying: Callable[[Any], None]
) -> None:
    """Call `began` once a CUDA graph's capture has begun, `ending` before it ends, and `replaying` before a replay."""
    graph_type: Any = torch.cuda.CUDAGraph
    begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        began(graph)

    @functools.wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        ending()
        end(graph, *args, **kwargs)

    @functools.wraps(replay)
    def heard_replay(graph: Any) -> None:
        replaying(graph)
        replay(graph)

    replace(undo, graph_type, "capture_begin", capture_begin)
    replace(undo, graph_type, "capture_end", capture_end)
    replace(undo, graph_type, "replay", heard_replay)


def report_peaks(undo: ExitStack, report: Callable[[int], None]) -> None:
    """Call `report` with a GPU's peak of allocated bytes whenever any code resets that peak."""

    def reporting(reset: Callable[..., None]) -> Callable[..., None]:
        def report_and_reset(device: Any = None) -> None:
            report(torch.cuda.max_memory_allocated(device))
            reset(device)

        return report_and_reset

    def wrap_resets(changes: ExitStack) -> None:
        for module in (torch.cuda, torch.cuda.memory):
            replace(changes, module, "reset_peak_memory_stats", reporting(module.reset_peak_memory_stats))

    hooks.install("peak_memory", undo, wrap_resets)
