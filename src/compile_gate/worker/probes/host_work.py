"""Counts of the Python and C function calls on the CPU, each attributed to the user's line that led to it."""

import os
import threading
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

import torch

from compile_gate.schema.measurement import Event, HostWork
from compile_gate.system import pauses
from compile_gate.torch_compat import dynamo, frames, inductor, threads
from compile_gate.worker import ranks
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import SEED, Driver

Line = tuple[str, str, int]  # file, function name and line number
_NO_LINE: Line = ("", "", 0)
_OUTSIDE, _OTHERS = "(outside your code)", "(others)"
_MAX_FUNCTIONS = 20
_MAX_PASSES, _TIME_BUDGET_S = 3, 0.5


class _CallCounter:
    """A profile hook that counts function calls into `counts`, while that is set.

    The hook must call no Python function, since Dynamo would compile it.
    """

    def __init__(self) -> None:
        self._users = {file for file in frames.loaded_files() if not frames.is_library(file)}
        # The calls that run a graph are left to the `kernels` check. Inductor's launches depend on its tuning and its
        # caches, and a backend that interprets the graph makes dozens of calls for each operator.
        generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR", inductor.FOLDER)
        self._launching = (inductor.FOLDER, generated, torch.fx.interpreter.__file__)
        self.counts: defaultdict[Line, int] | None = None

    def hear(self, frame: FrameType, event: str, _: Any) -> None:
        """Count one call at the user's nearest line, unless the gate makes it or it is part of running a graph."""
        counts = self.counts
        if counts is None or event not in ("call", "c_call") or frame.f_code.co_filename.startswith(frames.GATE):
            return
        caller: FrameType | None = frame
        if event == "call":  # `frame` is the function that is called
            caller = frame.f_back
        while caller is not None and caller.f_code.co_filename not in self._users:
            if caller.f_code.co_filename.startswith(self._launching):
                return
            caller = caller.f_back
        line = _NO_LINE
        if caller is not None:
            line = (caller.f_code.co_filename, caller.f_code.co_name, caller.f_lineno or 0)
        counts[line] += 1

    def of_a_pass(self, driver: Driver) -> dict[Line, int]:
        """Run one pass, and return its number of function calls by line."""
        counts: defaultdict[Line, int] = defaultdict(int)
        for index in driver.one_pass(SEED):
            self.counts = counts
            try:
                driver.invoke(index)
            finally:
                self.counts = None
        return dict(counts)


def _passes(driver: Driver) -> list[dict[Line, int]]:
    """Return the call counts of one pass, or of several if they are short, which shows whether the counts repeat."""
    counter = _CallCounter()
    passes: list[dict[Line, int]] = []
    with threads.profiled(counter.hear):
        if not threads.REACHES_RUNNING_THREADS and threading.active_count() > 1:
            driver.plain_pass()
        deadline = pauses.clock() + _TIME_BUDGET_S
        while not passes or (len(passes) < _MAX_PASSES and ranks.on_any(pauses.clock() < deadline)):
            passes.append(counter.of_a_pass(driver))
    return passes


def _function(line: Line) -> str:
    """Return the label of the function that contains `line`."""
    if line == _NO_LINE:
        return _OUTSIDE
    file, function, _ = line
    return f"{frames.relative(file)}: {dynamo.source_name(function)}"


def read(replay: Replay) -> HostWork:
    """Return the function calls per workload call in the pass with the fewest, in total and by user function."""
    passes, calls = _passes(replay.driver), len(replay.driver.calls)
    totals = [sum(counts.values()) for counts in passes]
    by_line = Counter(passes[totals.index(min(totals))])
    by_function: Counter[str] = Counter()
    busiest: dict[str, Line] = {}
    for line, count in by_line.most_common():
        by_function[_function(line)] += count
        busiest.setdefault(_function(line), line)
    named = dict(sorted(by_function.items(), key=lambda item: (-item[1], item[0]))[:_MAX_FUNCTIONS])
    lines: list[Event] = []
    for name in named:
        if name != _OUTSIDE:
            file, _, number = busiest[name]
            lines.append(frames.event_at((file, number), name))
    in_other_functions = min(totals) - sum(named.values())
    if in_other_functions:
        named[_OTHERS] = in_other_functions
    return HostWork(
        per_call=round(min(totals) / calls, 1),
        spread=round((max(totals) - min(totals)) / calls, 1),
        functions={name: round(count / calls, 1) for name, count in named.items()},
        busiest=tuple(lines),
    )
