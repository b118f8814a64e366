"""Tells whether a server has printed its `ready` line."""

import re
from pathlib import Path

from compile_gate.schema.commands import READY_MARKER


class Readiness:
    """Searches the output files in a run's folder, and reads each line of them only once.

    Each of the server's processes searches by itself, as the launcher does. If they relied on the launcher's polling,
    a compile right after the line could be taken for one before it.
    """

    def __init__(self, folder: Path, pattern: str) -> None:
        self._folder = folder
        self._pattern = re.compile(pattern)
        self._offsets: dict[Path, int] = {}

    def _has_a_new_match(self, file: Path) -> bool:
        offset = self._offsets.get(file, 0)
        with file.open("rb") as output:
            output.seek(offset)
            data = output.read()
        whole_lines_end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1  # an unfinished line is read again
        self._offsets[file] = offset + whole_lines_end
        return any(map(self._pattern.search, data.decode(errors="replace").splitlines()))

    def is_ready(self) -> bool:
        marker = self._folder / READY_MARKER
        if marker.exists():
            return True
        if not any(map(self._has_a_new_match, self._folder.glob("std*"))):
            return False
        marker.touch()
        return True
