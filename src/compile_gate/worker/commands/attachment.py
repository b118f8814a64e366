"""What the gate does in one process of a command, from its first compiled call until it exits."""

import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from compile_gate.errors import GateError
from compile_gate.schema.commands import RegionToReplay
from compile_gate.system import debug_log
from compile_gate.torch_compat import compiled_calls, frames, hooks
from compile_gate.torch_compat.compiled_calls import CompiledCall
from compile_gate.worker.commands.call_log import CallHistory, CallLog
from compile_gate.worker.commands.process import Observed

# Reports on the way may take this long in all, and then this share of the process's time.
_SAVING_S, _SAVING_SHARE = 2.0, 0.02


def _do_nothing() -> None:
    pass


def _rank_in_the_group() -> int:
    in_a_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if in_a_group else 0


class Attachment:
    """Follows the compiled calls of this process: it lists them, pauses at those to replay, or ends after enough.

    The file `PID.unfinished` stands in `folder` while the process has compiled something that is in no report yet. A
    report is saved after each call that compiled, and now and then later, so that a process that is killed leaves one.
    """

    def __init__(self, settings: dict[str, Any], folder: Path, rank: int | None, at_start: Collection[str]) -> None:
        self._settings, self._at_start = settings, at_start
        self._rank = _rank_in_the_group() if rank is None else rank
        frames.add_gate_folder(folder)
        self._file = folder / str(os.getpid())
        self._log, self._lock, self._thread = CallLog(), threading.RLock(), threading.local()
        self._is_paused = False
        self._calls, self._began, self._saving_s = 0, time.monotonic(), 0.0
        replay = settings["replay"]
        self._to_replay = [RegionToReplay(**region) for region in replay["regions"]] if replay else []
        self._reports = not settings["eager"] and not replay
        if self._reports:
            self._file.with_suffix(".unfinished").touch()
        hooks.works("regions")
        self._observed = None if settings["eager"] else Observed(settings, at_start)

    def detach(self) -> None:
        if self._observed:
            self._observed.detach()

    def save(self) -> None:
        """Write this process's report. If there can be none, write the error to the file `unfinished`."""
        if not self._reports or not self._observed:
            return
        unfinished = self._file.with_suffix(".unfinished")
        with self._lock, suppress(OSError):  # the process may outlive the run's folder
            try:
                text = json.dumps(dataclasses.asdict(self._observed.report(self._rank, self._log.regions())))
            except Exception as error:
                unfinished.write_text(str(error) if isinstance(error, GateError) else repr(error), encoding="utf-8")
                return
            unfinished.write_text(text, encoding="utf-8")
            unfinished.replace(self._file.with_suffix(".report"))

    def _save_on_the_way(self) -> None:
        """Save a report, unless such reports have taken too much time already."""
        began = time.monotonic()
        if self._saving_s > _SAVING_S + _SAVING_SHARE * (began - self._began):
            self._file.with_suffix(".unfinished").touch()
            return
        self.save()
        self._saving_s += time.monotonic() - began

    def _stop(self) -> None:
        """Save the report, and wait for the launcher to end the command."""
        self.save()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):  # the script closed or replaced it
                stream.flush()
        self._file.with_suffix(".stopped").touch()
        threading.Event().wait()

    def _pause(self, region: RegionToReplay, call: CompiledCall) -> None:
        """Serve the engine's builds of this region. They bring their own observers."""
        from compile_gate.worker.commands import replay  # only this run pays for importing the probes

        self._is_paused = True
        self.detach()
        try:
            replay.serve(self._settings["replay"]["address"], region, call, self._rank)
        finally:
            self._observed = Observed(self._settings, self._at_start)
            self._is_paused = False

    def before_call(self, frame: FrameType) -> Callable[[], None]:
        """Take note of a call of a compiled callable, and return the function to run after it."""
        if self._is_paused or getattr(self._thread, "is_in_a_call", False):
            return _do_nothing
        call = None
        if not hooks.failed("regions"):
            with hooks.guard("regions"):
                call = CompiledCall(frame) if compiled_calls.is_ordinary(frame) else None
        if call is None:
            return _do_nothing
        with self._lock:
            history, number = self._log.add(call.target)
        if limit := self._settings["calls"]:
            if history.calls == 1:
                self._file.with_suffix(".counting").touch()
            if history.calls > limit:
                self._stop()
        for region in self._to_replay:
            is_here = (region.test, region.function, region.call) == (history.test, history.function, number)
            if is_here and self._rank in region.ranks:
                self._pause(region, call)
        self._thread.is_in_a_call = True
        graphs_before = len(self._observed.graphs) if self._observed else 0
        return partial(self._after_call, history, number, call.target, graphs_before)

    def _after_call(self, history: CallHistory, number: int, target: Any, graphs_before: int) -> None:
        self._thread.is_in_a_call = False
        if not self._reports or not self._observed:
            return
        graphs = [graph.hash for graph in self._observed.graphs[graphs_before:]]
        with self._lock, debug_log.ignoring_errors("listing a region"):
            self._log.finish(history, number, target, graphs, self._observed.traced_code)
            self._calls += 1
            # Saving at each power of two keeps the counts of a killed process above half of the true ones.
            if graphs or self._calls.bit_count() == 1:
                self._save_on_the_way()
