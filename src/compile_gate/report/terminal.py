"""Writes to the terminal: with live progress and colour if it is interactive, and as plain lines in a log."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, TextIO

from compile_gate.report.text import for_log, one_line
from compile_gate.schema.results import CaseResult
from compile_gate.text.masking import mask_message

if TYPE_CHECKING:
    from rich.progress import Progress

_STYLES = {"PASS": "bold green", "WARN": "bold yellow", "FAIL": "bold red", "ERROR": "bold magenta", "SKIP": "dim"}


def _interactive(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def write(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Print the lines with secrets masked, and in a terminal with the verdicts in colour."""
    stream = stream or sys.stdout
    text = for_log("\n".join(lines))
    encoding = stream.encoding or "utf-8"
    text = text.encode(encoding, "replace").decode(encoding)
    if not _interactive(stream) or os.environ.get("NO_COLOR"):
        print(text, file=stream, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for word, style in _STYLES.items():
        styled.highlight_regex(rf"(?m)^{word}\b", style)
    Console(file=stream, soft_wrap=True).print(styled)


class DebugHandler(logging.Handler):
    """Prints log records on standard error, with secrets masked as in all other output."""

    def emit(self, record: logging.LogRecord) -> None:
        write(mask_message(self.format(record)).splitlines(), sys.stderr)


class TerminalProgress:
    """Shows a run's progress on standard error, which leaves standard output to the report."""

    def __init__(self, *, refreshing: bool = False) -> None:
        self._refreshing = refreshing
        self._lock = threading.Lock()
        self._running: dict[str, float] = {}
        self._total = self._finished = 0
        self._live: Progress | None = None

    def __enter__(self) -> "TerminalProgress":
        if _interactive(sys.stderr) and not os.environ.get("NO_COLOR"):
            from rich.console import Console
            from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

            columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
            # Redraw seldom, since this process shares the cores with the calls that are timed.
            self._live = Progress(*columns, console=Console(file=sys.stderr), transient=True, refresh_per_second=2)
            self._task = self._live.add_task("Importing torch and the suites")
            self._live.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._live:
            self._live.stop()

    def say(self, text: str) -> None:
        """Print one line, above the live display if there is one."""
        if self._live:
            self._live.console.out(for_log(text), highlight=False)
        else:
            write([text], sys.stderr)

    def still_working(self, text: str) -> None:
        self.say(one_line(text))

    def _show_running(self) -> None:
        if self._live:
            self._live.update(
                self._task, description=one_line(f"{self._finished}/{self._total} {', '.join(self._running)}")
            )

    def expect(self, cases: int) -> None:
        self._total = cases

    def started(self, case_id: str) -> None:
        with self._lock:
            self._running[case_id] = time.monotonic()
            self._show_running()

    def _word(self, result: CaseResult) -> str:
        """Return a verdict as the progress shows it. Under `refresh`, a failure that is accepted reads "moved"."""
        is_accepted = self._refreshing and result.verdict == "fail" and not result.wrong
        return "moved" if is_accepted else result.verdict

    def finished(self, result: CaseResult, regions: Sequence[CaseResult]) -> None:
        """Print a case's verdict and how long it took, and the verdicts of its regions."""
        with self._lock:
            self._finished += 1
            seconds = time.monotonic() - self._running.pop(result.id)
            count = f"[{self._finished}/{self._total}]"
            self.say(f"{count} {self._word(result):5} {one_line(result.id)} ({seconds:.0f} s)")
            for region in regions:
                self.say(f"{' ' * len(count)} {self._word(region):5} {one_line(region.id)}")
            self._show_running()
