"""Counts the calls of compiled callables in one process of a command, and lists its regions."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from compile_gate.schema.measurement import Region
from compile_gate.schema.record import Location
from compile_gate.torch_compat import frames, graph_hashes, packages
from compile_gate.torch_compat.dynamo import Graph
from compile_gate.worker.commands.step_log import StepLog

_MAX_LATER_CALLS = 2  # with the call that compiled, that makes three, as a suite's case usually declares


@dataclass
class _CompileAndReuse:
    """A call that compiled, and the calls of the same callable that followed until the next compile."""

    first_call: int
    graphs: tuple[Graph, ...]
    location: Location | None
    world_size: int
    parts: tuple[str, ...]
    calls: int = 1
    later_calls: list[int] = field(default_factory=list)  # the numbers of the first few that ran these graphs
    runs_before_the_call: int = 0

    @property
    def runs(self) -> int:
        """How often its graphs have run."""
        return sum(graph.frame.runs for graph in self.graphs if graph.frame)

    def add_call(self, number: int) -> None:
        """Count a later call. Keep its number for the replay only if it ran these graphs, and not earlier ones."""
        self.calls += 1
        if len(self.later_calls) < _MAX_LATER_CALLS and self.runs > self.runs_before_the_call:
            self.later_calls.append(number)


@dataclass(eq=False)
class CallHistory:
    """The calls of one callable in one test, with autograd either on or off."""

    test: str
    function: str
    grad: bool
    is_package: bool
    calls: int = 0
    compiles: list[_CompileAndReuse] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str, bool]:
        """What its calls are numbered by. Several callables may share it, as the blocks of a model do."""
        return self.test, self.function, self.grad

    def begin_call(self) -> None:
        """Note how often the latest graphs have run, so that `add_call` can tell whether this call runs them."""
        if self.compiles:
            self.compiles[-1].runs_before_the_call = self.compiles[-1].runs


def _without_ddp(target: Any) -> Any:
    return target.module if isinstance(target, nn.parallel.DistributedDataParallel) else target


def _name_of(target: Any) -> str:
    """Return the name of a module's class, of a method with its class, or of a function."""
    target = _without_ddp(target)
    if inspect.ismethod(target):
        return f"{type(target.__self__).__name__}.{getattr(target, '__name__', 'method')}"
    if inspect.isroutine(target):
        return str(target.__name__).strip("<>")
    return type(target).__name__


def _identity_of(target: Any) -> object:
    """Return an object that identifies a callable from call to call.

    Python makes a new bound method at each access, and a new function each time that a `def` or `lambda` runs.
    """
    if inspect.ismethod(target):
        return target.__self__
    if inspect.isfunction(target) and not target.__closure__:
        return target.__code__
    return target


def _location_of(target: Any) -> Location | None:
    """Return the line that defines a callable if that is the user's, and else the user's line that calls it."""
    target = _without_ddp(target)
    function = target
    if isinstance(target, nn.Module):
        function = inspect.unwrap(type(target).forward)
    code = getattr(function, "__code__", None)
    definition = [(code.co_filename, code.co_firstlineno)] if code else []
    frame = frames.own([*frames.live(), *definition])
    return Location(file=frames.relative(frame[0]), line=frame[1]) if frame else None


def _parts_of(target: Any, traced: Iterable[CodeType]) -> tuple[str, ...]:
    """Return the names that the parts of a callable would have as regions of their own."""
    names: set[str] = set()
    if isinstance(target, nn.Module):
        names.update(map(_name_of, target.modules()))
    for code in traced:
        if frames.is_model_code(code.co_filename):
            qualified_name = getattr(code, "co_qualname", code.co_name)  # Python 3.10 has none
            names |= {code.co_name, qualified_name, qualified_name.removesuffix(".forward")}
    return tuple(sorted(names))


def is_in_a_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _world_size() -> int:
    return torch.distributed.get_world_size() if is_in_a_process_group() else 1


class CallLog:
    """Records the outermost calls of compiled callables.

    Calls are numbered by test and by the callable's name, which lets another run of the command find the same call.
    Those without autograd are numbered apart, so that ranks agree on a training call although only one evaluates.
    """

    def __init__(self) -> None:
        self._numbers: Counter[tuple[str, str, bool]] = Counter()
        self._by_object = WeakIdKeyDictionary()
        self._by_name: dict[tuple[str, str, bool], CallHistory] = {}  # for objects that take no weak reference
        self._compiled: list[CallHistory] = []
        self.steps = StepLog[CallHistory]()

    def add(self, test: str, target: Any) -> tuple[CallHistory, int]:
        """Count a call. Return the history of its callable, and the number of earlier calls under the same name."""
        function = _name_of(target)
        grad = torch.is_grad_enabled()
        try:
            histories = self._by_object.setdefault(_identity_of(target), {})
        except TypeError:
            histories = self._by_name
        key = (test, function, grad)
        history: CallHistory = histories.setdefault(key, CallHistory(test, function, grad, packages.is_package(target)))
        history.calls += 1
        number = self._numbers[key]
        self._numbers[key] += 1
        return history, number

    def finish(
        self, history: CallHistory, number: int, target: Any, graphs: Sequence[Graph], traced: Iterable[CodeType]
    ) -> None:
        """Note the end of a call, with the graphs that it compiled, and the code that Dynamo traced."""
        if history.is_package and not history.compiles:
            graphs = [packages.graph_of(target)]
        if not graphs:
            if history.compiles:
                history.compiles[-1].add_call(number)
            return
        self.steps.note_compile()
        if not history.compiles:
            self._compiled.append(history)
        compiled = _CompileAndReuse(
            number, tuple(graphs), _location_of(target), _world_size(), _parts_of(target, traced)
        )
        history.compiles.append(compiled)

    def _calls_per_second(self) -> dict[CallHistory, float]:
        """Return the steady rate of calls of each callable that compiled.

        The calls of a callable that never compiled count for the first one of the same name, whose graphs it reuses.
        """
        first_to_compile: dict[tuple[str, str, bool], CallHistory] = {}
        for history in self._compiled:
            first_to_compile.setdefault(history.key, history)
        rates: dict[CallHistory, float] = defaultdict(float)
        for history, rate in self.steps.calls_per_second().items():
            if not history.compiles:
                history = first_to_compile.get(history.key, history)
            rates[history] += rate
        return rates

    def regions(self) -> tuple[Region, ...]:
        """Return a region for each callable that compiled, at the compile that served the most calls.

        A callable that only ran another's graphs, as the later blocks of a model do, is no region of its own.
        """
        rates = self._calls_per_second()
        found = []
        for history in self._compiled:
            compiled = max(history.compiles, key=lambda compiled: compiled.calls)
            hashes = tuple(graph.hash for graph in compiled.graphs)
            region = Region(
                name=history.function,
                graph_hash=graph_hashes.of_all(hashes),
                test=history.test,
                function=history.function,
                grad=history.grad,
                call=compiled.first_call,
                later_calls=tuple(compiled.later_calls),
                graphs=hashes,
                location=compiled.location,
                world_size=compiled.world_size,
                parts=compiled.parts,
                is_package=history.is_package,
                calls_per_s=rates[history],
            )
            found.append(region)
        return tuple(found)
