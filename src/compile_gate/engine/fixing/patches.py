"""A patch: the old and the new contents of some files, as a diff for `git apply` or written to the working tree."""

import difflib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from compile_gate.errors import GateError
from compile_gate.schema.record import Location


def _lines(data: bytes) -> list[bytes]:
    """Split a file as git does, only at line feeds."""
    return io.BytesIO(data).readlines()


def _in_a_header(path: str) -> bytes:
    """Return a path as git writes it in a diff, in quotes if it has unusual characters."""
    name = os.fsencode(path)
    special = [byte for byte in name if byte <= 32 or byte in b'"\\']
    if not special:
        return name
    escaped = (b"\\%03o" % byte if byte in special and byte != 32 else bytes([byte]) for byte in name)
    return b'"' + b"".join(escaped) + b'"'


@dataclass(frozen=True)
class Patch:
    """The changed files, by their real paths. In the diff, paths are relative to `top`."""

    top: Path
    old: Mapping[Path, bytes]
    new: Mapping[Path, bytes]

    def _diff_lines(self, path: Path, context: int) -> Iterator[bytes]:
        name = path.relative_to(self.top).as_posix()
        names = _in_a_header(f"a/{name}"), _in_a_header(f"b/{name}")
        yield b"diff --git %s %s\n" % names
        old, new = _lines(self.old[path]), _lines(self.new[path])
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, *names, n=context):
            yield line
            if not line.endswith(b"\n"):
                yield b"\n\\ No newline at end of file\n"

    def diff(self, context: int = 3) -> bytes:
        """Return the patch for `git apply`, with this many unchanged lines around each change."""
        return b"".join(line for path in sorted(self.new) for line in self._diff_lines(path, context))

    def location_before(self, root: Path, place: Location) -> Location:
        """Return where a line of the patched code was before. A new line counts as the one that it replaced."""
        path = (root / place.file).resolve()
        if path not in self.new:
            return place
        matcher = difflib.SequenceMatcher(None, _lines(self.old[path]), _lines(self.new[path]), autojunk=False)
        index = place.line - 1
        for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            if new_start <= index < new_end:
                offset = index - new_start if old_end - old_start == new_end - new_start else 0
                return Location(file=place.file, line=old_start + offset + 1)
        return place

    def write(self) -> None:
        """Change the working tree. If a file was edited since it was read, raise and change nothing."""
        try:
            for path in self.new:
                if path.read_bytes() != self.old[path]:
                    raise GateError(f"{path} changed while the repairs were verified, so nothing was written.")
                if not os.access(path, os.W_OK) or not os.access(path.parent, os.W_OK):
                    raise GateError(f"{path} is read-only, so nothing was written.")
            for path, data in self.new.items():
                with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                    draft = Path(folder, path.name)
                    draft.write_bytes(data)
                    shutil.copymode(path, draft)
                    draft.replace(path)
        except OSError as error:
            raise GateError(f"The patch cannot be written: {error}") from None
