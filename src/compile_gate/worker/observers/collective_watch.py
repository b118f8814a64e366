"""The observer of collectives, which reports each with the user's line, even when a CUDA graph replays it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from compile_gate.torch_compat import cuda_graphs, dynamo, frames, hooks, kernel_sources, process_groups
from compile_gate.torch_compat.process_groups import Collective
from compile_gate.worker import ranks

Listener = Callable[[Collective, frames.Frame | None], None]


class Places:
    """A lookup of the user's line that issues the running collective, even from inside a compiled graph."""

    def __init__(self, watch: dynamo.DynamoWatch, lines: kernel_sources.Lines) -> None:
        self._watch = watch
        self._lines = lines
        self._run = -1  # the number of the graph run that issued the last collective
        self._issued_in_run: list[str] = []

    def _traced(self, kind: str, stack: list[frames.Frame]) -> tuple[frames.Frame, ...]:
        """Return the stack at which Dynamo traced the running collective, or () if there is none."""
        for key in self._lines.running(reversed(stack)):
            node = self._watch.nodes.get(key)
            if node and node.stack:
                return node.stack
        # Backends other than Inductor run the collectives in the order in which Dynamo captured them.
        if self._run != self._watch.runs:
            self._run = self._watch.runs
            self._issued_in_run = []
        earlier = self._issued_in_run.count(kind)
        self._issued_in_run.append(kind)
        graph = self._watch.running
        if graph is None:
            return ()
        captured = [source.stack for name, source in graph.operators if process_groups.kind_of(name) == kind]
        if earlier < len(captured):
            return captured[earlier]
        return ()

    def of(self, kind: str) -> frames.Frame | None:
        """Return the user's line that issues the running collective of this kind, or None."""
        stack = frames.live()
        return frames.own([*stack, *self._traced(kind, stack)])


class CollectiveWatch:
    """An observer that calls a listener for each collective that runs.

    A CUDA graph's collectives pass through torch's dispatcher only during capture, when they do not run. So they are
    stored then, and reported at each replay. Kernel names cannot replace this: they give neither a line nor a size, and
    NCCL launches no kernel for a group of one rank.
    """

    def __init__(self, undo: ExitStack, device: torch.device, places: Places) -> None:
        self._device, self._places = device, places
        self._listener: Listener | None = None
        self._is_intercepting = False
        self._capturing: Any = None  # the CUDA graph that is being captured
        self._in_graph: WeakKeyDictionary[Any, list[tuple[Collective, frames.Frame | None]]] = WeakKeyDictionary()
        if ranks.in_a_group():
            hooks.install("captured_collectives", undo, self._follow_cuda_graphs)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Call `listener` before each collective begins."""
        self._listener = listener
        try:
            with self._intercepting():
                yield
        finally:
            self._listener = None

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Register `_hear` with the dispatcher for this block, unless it is already registered.

        The hook slows collectives down, so it is removed afterwards.
        """
        if self._is_intercepting:
            yield
            return
        self._is_intercepting = True
        try:
            with process_groups.listening(self._hear):
                yield
        finally:
            self._is_intercepting = False

    def _hear(self, collective: Collective) -> None:
        """Pass a collective to the listener, or store it with the CUDA graph that is being captured."""
        line = self._places.of(collective.kind)
        # A collective on CPU tensors runs immediately, even during a capture.
        if self._capturing is not None and collective.device_type in (self._device.type, None):
            self._in_graph[self._capturing].append((collective, line))
        elif self._listener:
            self._listener(collective, line)

    def _follow_cuda_graphs(self, undo: ExitStack) -> None:
        """Store the collectives of each CUDA graph during its capture, and report them at each replay."""
        during_capture = undo.enter_context(ExitStack())

        def began(graph: Any) -> None:
            self._capturing = graph
            self._in_graph[graph] = []
            during_capture.enter_context(self._intercepting())

        def ending() -> None:
            during_capture.close()
            self._capturing = None

        def replaying(graph: Any) -> None:
            if self._listener:
                for collective, line in self._in_graph.get(graph, ()):
                    self._listener(collective, line)

        cuda_graphs.follow_graphs(undo, began=began, ending=ending, replaying=replaying)
