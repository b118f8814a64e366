"""Follows one process of a command, from its first compile until it exits."""

import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from compile_gate.errors import GateError
from compile_gate.schema.commands import RegionToReplay
from compile_gate.schema.run_counts import RunCounts
from compile_gate.system import debug_log
from compile_gate.torch_compat import compile_starts, compiled_calls, dynamo, frames, hooks
from compile_gate.torch_compat.compiled_calls import CompiledCall
from compile_gate.worker.commands.call_log import CallHistory, CallLog, is_in_a_process_group
from compile_gate.worker.commands.earlier_calls import EarlierCalls
from compile_gate.worker.commands.late_compiles import LateCompiles
from compile_gate.worker.commands.per_test import PerTestLog
from compile_gate.worker.commands.process import ObservedProcess
from compile_gate.worker.commands.readiness import Readiness

# The time that interim reports may take in all: these seconds, plus this share of the time since attaching.
_SAVING_BUDGET_S = 2.0
_SAVING_BUDGET_SHARE = 0.02


def _do_nothing() -> None:
    pass


def _rank_in_the_group() -> int:
    return torch.distributed.get_rank() if is_in_a_process_group() else 0


class Attachment:
    """Follows the compiled calls of this process.

    In a first run it lists them as regions, and in a replay it pauses at those regions. With the setting `calls`, it
    stops the process after that many calls of one callable.

    The file `PID.unfinished` exists in `folder` while the process has compiled something that is in no report yet. A
    report is saved after each call that compiled, and now and then later, so that a process that is killed leaves one.

    `tests` are the pytest tests that have begun, outermost first, each with whether its compiled code is shared.
    """

    def __init__(
        self,
        settings: dict[str, Any],
        folder: Path,
        rank: int | None,
        at_start: Collection[str],
        tests: Sequence[tuple[str, bool]],
    ) -> None:
        self._settings = settings
        self._at_start = at_start
        self._rank = _rank_in_the_group() if rank is None else rank
        frames.add_gate_folder(folder)
        self._file = folder / str(os.getpid())
        self._log = CallLog()
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._paused_thread: int | None = None
        self._pausing = threading.Lock()
        self._calls = 0
        self._began = time.monotonic()
        self._saving_s = 0.0
        replay = settings["replay"]
        self._to_replay = [RegionToReplay(**region) for region in replay["regions"]] if replay else []
        self._earlier = {region.name: EarlierCalls(region) for region in self._to_replay}
        self._writes_report = not settings["eager"] and not replay
        if self._writes_report:
            self._file.with_suffix(".unfinished").touch()
            self._run_counts = RunCounts(self._file.with_suffix(".counts"))
        hooks.works("regions")  # this marks the hook as failed if this torch lacks one of its targets
        self._undo_frames = ExitStack()
        self._undo_kernels = ExitStack()
        self._observed = None
        self._late_compiles = None
        if not settings["eager"]:
            # This hook is installed before the observers' hooks, so that it stays when a pause removes those.
            compile_starts.watch_frames(self._undo_frames, self._note_compile)
            self._observed = ObservedProcess(settings, at_start)
        observers = None
        if self._observed and self._writes_report:
            observers = self._observed.observers
        self.tests = PerTestLog(observers, tests)
        if observers and settings["ready"]:
            readiness = Readiness(folder, settings["ready"])
            self._late_compiles = LateCompiles(readiness, observers.dynamo, self.save)
            compile_starts.watch_kernels(self._undo_kernels, self._late_compiles.note, self._late_compiles.begin_call)

    def detach(self) -> None:
        """Undo every hook, in the reverse order of their installation."""
        self._undo_kernels.close()
        if self._observed:
            self._observed.detach()
        self._undo_frames.close()

    def _note_compile(self, code: CodeType) -> None:
        self.tests.note_compile(code)
        if self._late_compiles:
            self._late_compiles.note("dynamo", dynamo.source_name(code.co_name))

    def _report_text(self, observed: ObservedProcess) -> str:
        late_compiles = self._late_compiles.read() if self._late_compiles else None
        regions = tuple(dataclasses.replace(region, rank=self._rank) for region in self._log.regions())
        report = observed.report(self._rank, regions, self.tests.read(), late_compiles)
        return json.dumps(dataclasses.asdict(report))

    def save(self) -> None:
        """Write this process's report. If there can be none, write the error to `PID.unfinished`."""
        if not self._writes_report or not self._observed:
            return
        unfinished = self._file.with_suffix(".unfinished")
        with self._lock, suppress(OSError):  # the process may outlive the run's folder
            try:
                text = self._report_text(self._observed)
            except Exception as error:
                problem = str(error) if isinstance(error, GateError) else repr(error)
                unfinished.write_text(problem, encoding="utf-8")
                return
            draft = self._file.with_suffix(".draft")
            draft.write_text(text, encoding="utf-8")
            draft.replace(self._file.with_suffix(".report"))
            unfinished.unlink(missing_ok=True)

    def _save_interim_report(self, has_compiled: bool) -> None:
        """Save a report while the script runs, unless such reports have taken too much time already.

        A server saves after every compile whatever that costs, since it is always ended by a signal.
        """
        began = time.monotonic()
        budget_s = _SAVING_BUDGET_S + _SAVING_BUDGET_SHARE * (began - self._began)
        is_over_budget = self._saving_s > budget_s
        if is_over_budget and not has_compiled:
            return
        if is_over_budget and not self._settings["ready"]:
            self._file.with_suffix(".unfinished").touch()
            return
        self.save()
        self._saving_s += time.monotonic() - began

    def _stop_at_the_call_limit(self, history: CallHistory) -> None:
        """If a callable has had its number of `calls`, save the report and wait for the launcher to end the command."""
        limit = self._settings["calls"]
        if not limit:
            return
        if history.calls == 1:
            self._file.with_suffix(".counting").touch()  # tells the launcher to wait for this process too
        if history.calls <= limit:
            return
        self.save()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):  # the script closed or replaced it
                stream.flush()
        self._file.with_suffix(".stopped").touch()
        threading.Event().wait()

    def _pause(self, region: RegionToReplay, call: CompiledCall) -> None:
        """Hold the script at this call, and serve the engine's builds of the region until the engine hangs up.

        Those builds attach their own observers, so this process's are detached meanwhile.
        """
        from compile_gate.worker.commands import replay  # only this run pays for importing the probes

        with self._pausing:
            self._paused_thread = threading.get_ident()
            if self._observed:
                self._observed.detach()
            try:
                earlier = self._earlier[region.name].take(call)
                replay.serve(self._settings["replay"]["address"], region, call, earlier, self._rank)
            finally:
                self._observed = ObservedProcess(self._settings, self._at_start)
                self._paused_thread = None

    def _is_part_of_a_replay(self) -> bool:
        """Whether another thread is paused, so that this call may be part of its replay.

        In a server, other threads are answering further requests instead. They wait here until the pause ends, so that
        the replay does not count their work.
        """
        if self._paused_thread is None:
            return False
        if not self._settings["ready"]:
            return True
        with self._pausing:
            return False

    def before_call(self, frame: FrameType) -> Callable[[], None]:
        """Take note of a call of a compiled callable, and return the function to run after it."""
        if self._paused_thread == threading.get_ident() or getattr(self._thread, "is_in_a_call", False):
            return _do_nothing
        call = None
        if not hooks.failed("regions"):
            with hooks.guard("regions"):
                call = CompiledCall(frame) if compiled_calls.is_ordinary(frame) else None
        if call is None or self._is_part_of_a_replay():
            return _do_nothing
        with self._lock:
            history, number = self._log.add(self.tests.current, call.target)
            self.tests.note_call(history.function)
            if self._settings["explaining"]:
                self._log.steps.add(time.monotonic() - self._saving_s, history, history.grad)
        self._stop_at_the_call_limit(history)
        for region in self._to_replay:
            is_here = (region.test, region.function, region.grad) == history.key
            if is_here and self._rank in region.ranks and self._earlier[region.name].should_pause(number, call):
                self._pause(region, call)
        self._thread.is_in_a_call = True
        history.begin_call()
        graphs_before = len(self._observed.graphs) if self._observed else 0
        count_late_compiles = self._late_compiles.begin_call() if self._late_compiles else _do_nothing
        return partial(self._after_call, history, number, call.target, graphs_before, count_late_compiles)

    def _after_call(
        self,
        history: CallHistory,
        number: int,
        target: Any,
        graphs_before: int,
        count_late_compiles: Callable[[], None],
    ) -> None:
        self._thread.is_in_a_call = False
        for earlier in self._earlier.values():
            earlier.end_call()
        if not self._writes_report or not self._observed:
            return
        graphs = self._observed.graphs[graphs_before:]
        with self._lock, debug_log.ignoring_errors("listing a region"):
            watch = self._observed.observers.dynamo
            self._run_counts.write(watch.runs, watch.ops_run)
            self._log.finish(history, number, target, graphs, self._observed.traced_code)
            self._calls += 1
            # Also save after 1, 2, 4, 8, ... calls. A process that is killed then still reports its peak memory, and
            # which of its compiles was used most.
            if graphs or self._calls.bit_count() == 1:
                self._save_interim_report(has_compiled=bool(graphs))
        with hooks.guard("frame_compiles"):
            count_late_compiles()
