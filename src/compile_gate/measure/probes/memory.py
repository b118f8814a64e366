"""Memory, including what CUDA graphs hold in their private pools."""

import functools
import itertools
import resource
from collections.abc import Iterable
from typing import Any

import torch

from compile_gate.measure.workload.holdings import Holdings


def requested_bytes(which: str) -> int:
    """What tensors asked for. The allocator rounds that up by amounts that depend on the blocks it has cached."""
    return int(torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"][which])


class Captures:
    """Counts replays of CUDA graphs, torch's own or captured by hand, and sizes their pools.

    A replay allocates nothing, and a pool's reserved size depends on what autotuning left in it. What the graph
    really needs is allocated while it is captured, so it is measured then.
    """

    def __init__(self, device: torch.device) -> None:
        self.replays = 0
        self._captures = 0
        self._start: dict[object, int] = {}
        self._need: dict[object, int] = {}
        self._allocated_at_begin = 0
        if device.type == "cuda":
            self._hook(torch.cuda.CUDAGraph)

    def _hook(self, graph_type: Any) -> None:
        begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

        @functools.wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            self._captures += 1
            self._allocated_at_begin = requested_bytes("current")
            torch.cuda.reset_peak_memory_stats()
            begin(graph, *args, **kwargs)

        @functools.wraps(end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
            end(graph, *args, **kwargs)
            pool = tuple(graph.pool())
            # Graphs of one call, such as a forward and its backward, stack up in their pool.
            start = self._start.setdefault(pool, self._allocated_at_begin)
            self._need[pool] = max(self._need.get(pool, 0), requested_bytes("peak") - start)

        @functools.wraps(replay)
        def counted_replay(graph: Any) -> None:
            self.replays += 1
            replay(graph)

        graph_type.capture_begin, graph_type.capture_end, graph_type.replay = capture_begin, capture_end, counted_replay

    def next_call(self) -> None:
        self._start.clear()

    @property
    def activity(self) -> int:
        return self.replays + self._captures

    @property
    def pool_bytes(self) -> int:
        return sum(self._need.values())


def peak_of(allocations: Iterable[int]) -> int:
    return max(itertools.accumulate(allocations, initial=0))


def resident_bytes(holdings: Holdings, device: torch.device) -> int:
    """Weights, state and the largest call's inputs, each storage once."""

    def storages(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
        here = [each for each in tensors if each.device.type == device.type and each.layout == torch.strided]
        plain = [each for each in here if type(each) in (torch.Tensor, torch.nn.Parameter)]
        wrapped = {id(each): each.nbytes for each in here if type(each) not in (torch.Tensor, torch.nn.Parameter)}
        return wrapped | {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in plain}

    weights = storages(holdings.weights().values())
    calls = (storages(holdings.input_tensors(index).values()) for index in range(len(holdings.inputs)))
    return max(sum((weights | inputs).values()) for inputs in calls)


def footprint(device: torch.device) -> int:
    """Roughly what another worker like this one would take of the device's memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) + 2**30  # a context and its libraries
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
