"""Observes a rank from outside its process: the collectives that it has issued, and its current stack."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from compile_gate.engine.workers.process import Worker
from compile_gate.schema.files import adapter
from compile_gate.schema.inputs import is_installed
from compile_gate.schema.protocol import Issued
from compile_gate.schema.record import Location

_FRAME = re.compile(r"(\d+) ([^\0]*)\0")  # a line number and its file, as `worker/stack_answers.py` writes them
# A rank with one of these paths on its stack is compiling or loading compiled code, and may show no progress for a long
# time.
_COMPILER_PATHS = (
    "convert_frame.py",
    "compile_fx.py",
    "async_compile.py",
    "codecache.py",
    "/triton/",
    "/torch/export/",
)


class RankWatch:
    """Reads the files in which one rank writes its stack and its journal, which lists its collectives."""

    def __init__(self, worker: Worker, folder: Path, root: Path) -> None:
        self.worker = worker
        self._root = root
        self.journal_file = folder / f"{worker.pid}.journal"
        self.stack_file = folder / f"{worker.pid}.stack"
        self.stack_pipe = folder / f"{worker.pid}.pipe"
        self.journal_file.touch()
        self.journal: list[Issued] = []
        self._read_bytes = 0

    def read_journal(self) -> None:
        """Add to `journal` the collectives that the rank has written since the last read."""
        with self.journal_file.open("rb") as file:
            file.seek(self._read_bytes)
            for line in file:
                if line.endswith(b"\n"):
                    self._read_bytes += len(line)
                    self.journal.append(adapter(Issued).validate_python(json.loads(line)))

    def ask_for_stack(self) -> None:
        """Ask the rank to write its stack, which it does at once unless native code holds the GIL."""
        with suppress(OSError):  # the rank is not listening yet, or has exited
            os.truncate(self.stack_file, 0)
            with os.fdopen(os.open(self.stack_pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                pipe.write(b"?")

    def stack(self) -> list[tuple[str, str]]:
        """Return the file and line of each frame that the rank last wrote, innermost first."""
        if not self.stack_file.exists():
            return []
        text = self.stack_file.read_text("utf-8", "surrogateescape")
        return [(file, line) for line, file in _FRAME.findall(text)]

    def is_compiling(self) -> bool:
        return any(sign in file for file, _ in self.stack() for sign in _COMPILER_PATHS)

    def line(self) -> Location | None:
        """Return the innermost line of the project's own code on the rank's stack."""
        for file, line in self.stack():
            if Path(file).is_relative_to(self._root) and not is_installed(file) and "/compile_gate/" not in file:
                return Location(file=str(Path(file).relative_to(self._root)), line=int(line))
        return None

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return float(sum(psutil.Process(self.worker.pid).cpu_times()[:2]))
        return 0.0
