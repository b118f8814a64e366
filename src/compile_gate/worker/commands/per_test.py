"""Divides what one process compiles among its pytest tests, and makes each test compile as if it ran alone."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType

from compile_gate.schema.measurement import CompileCost, Coverage, PerTest
from compile_gate.system import debug_log
from compile_gate.torch_compat import compile_starts
from compile_gate.worker.observers import breaks, cudagraphs, fallback, recompiles
from compile_gate.worker.observers.attached import Observers

# The lists of a `DynamoWatch` that grow as a process compiles, and its counters.
_LISTS = ("graphs", "breaks", "recompiles", "limits", "suppressed")
_COUNTERS = ("runs", "runs_in_calls", "ops_run")

Mark = dict[str, int]  # the lengths of the observers' lists, and their counters, at one moment


def _mark(observers: Observers) -> Mark:
    """Return how much the observers have seen so far."""
    mark = {name: len(getattr(observers.dynamo, name)) for name in _LISTS}
    mark |= {name: getattr(observers.dynamo, name) for name in _COUNTERS}
    return mark | {"graph_notes": len(observers.graph_notes), "replays": observers.captures.replays}


def _during(observers: Observers, spans: Sequence[tuple[Mark, Mark]]) -> Observers:
    """Return a copy of the observers that holds only what they saw between these pairs of marks."""

    def items(owner: object, name: str) -> list[object]:
        return [item for start, end in spans for item in getattr(owner, name)[start[name] : end[name]]]

    def increase(name: str) -> int:
        return sum(end[name] - start[name] for start, end in spans)

    part = copy.copy(observers)
    part.dynamo = copy.copy(observers.dynamo)
    part.captures = copy.copy(observers.captures)
    vars(part.dynamo).update({name: items(observers.dynamo, name) for name in _LISTS})
    vars(part.dynamo).update({name: increase(name) for name in _COUNTERS})
    vars(part).update(graph_notes=items(observers, "graph_notes"))
    part.captures.replays = increase("replays")
    return part


@dataclass
class _RunningTest:
    """A test that has begun. A shared fixture that is set up for it interrupts it, so it may have several spans."""

    id: str
    is_shared: bool
    start: Mark
    spans: list[tuple[Mark, Mark]] = field(default_factory=list)
    callables: set[str] = field(default_factory=set)
    shares_code: bool = False


class PerTestLog:
    """Records what each pytest test of one process compiles. Code outside any test counts as the test "".

    Dynamo caches compiled code on the function. If an earlier test had compiled it, a test would see none of its graph
    breaks, and would recompile it for its own shapes. So the code is dropped after each test. What a shared fixture or
    an import compiled is kept while tests may use it, since a test may assert that it does not compile again.
    """

    def __init__(self, observers: Observers | None, running: Sequence[tuple[str, bool]]) -> None:
        self._observers = observers
        self._running = [_RunningTest(test, is_shared, self._now()) for test, is_shared in running]
        self._finished: dict[str, PerTest] = {}
        self._compiled: dict[int, CodeType] = {}  # by identity, since the code of two functions may compare as equal
        self._kept: dict[str, set[int]] = {}  # by the id of the fixture or import

    @property
    def current(self) -> str:
        return self._running[-1].id

    def _now(self) -> Mark:
        return _mark(self._observers) if self._observers else {}

    def note_call(self, name: str) -> None:
        self._running[-1].callables.add(name)

    def note_compile(self, code: CodeType) -> None:
        test = self._running[-1]
        self._compiled[id(code)] = code
        if any(id(code) in kept for owner, kept in self._kept.items() if owner != test.id):
            test.shares_code = True
        if test.is_shared:
            self._kept.setdefault(test.id, set()).add(id(code))

    def begin(self, test: str, is_shared: bool) -> None:
        """Start a test, a shared fixture or an import. Until `end`, nothing counts for the one that it interrupts."""
        outer = self._running[-1]
        now = self._now()
        if now != outer.start:
            outer.spans.append((outer.start, now))
        outer.start = now
        self._running.append(_RunningTest(test, is_shared, now))

    def end(self) -> None:
        """Finish the innermost test: keep its figures, and drop its compiled code unless that is shared."""
        test = self._running.pop()
        self._running[-1].start = self._now()
        if not test.is_shared:
            self._drop_code()
        # An error must not reach pytest. The report of the whole process reads the same events, and shows it.
        with debug_log.ignoring_errors("reading what a test compiled"):
            figures = self._figures(test, [*test.spans, (test.start, self._now())])
            if figures.compiles_anything:
                self._finished[test.id] = figures

    def release(self, fixture: str) -> None:
        """Let the code that a fixture compiled be dropped at the end of the test."""
        self._kept.pop(fixture, None)

    def _drop_code(self) -> None:
        """Make Dynamo forget all compiled code that no live fixture or import compiled."""
        kept = set().union(*self._kept.values())
        unused = [self._compiled.pop(key) for key in self._compiled.keys() - kept]
        compile_starts.forget(unused)

    def _figures(self, test: _RunningTest, spans: Sequence[tuple[Mark, Mark]]) -> PerTest:
        if not self._observers:
            return PerTest()
        seen = _during(self._observers, spans)
        graphs = seen.dynamo.graphs
        return PerTest(
            coverage=Coverage(
                graph_runs=seen.dynamo.runs,
                outside_ops=None,
                inside_ops=seen.dynamo.ops_run,
                callables=tuple(sorted(test.callables)),
            ),
            fallbacks=tuple(event for event in fallback.read(seen) if event.kind != "nothing"),
            graph_breaks=breaks.read(seen),
            recompiles=recompiles.by_function(seen),
            cudagraphs=cudagraphs.summarize(seen.graph_notes, seen.captures.replays),
            compile_cost=CompileCost(
                graphs=len(graphs),
                ops=sum(graph.ops for graph in graphs),
                guards=sum(graph.guards for graph in graphs),
                time_s=0,
            ),
            shares_code=test.shares_code,
        )

    def read(self) -> dict[str, PerTest]:
        """Return the figures of each test that has compiled, or has run compiled code. A running test is among them."""
        tests = dict(self._finished)
        for test in self._running:
            spans = list(test.spans)
            if test is self._running[-1]:
                spans.append((test.start, self._now()))
            figures = self._figures(test, spans)
            if figures.compiles_anything:
                tests[test.id] = figures
        return tests
