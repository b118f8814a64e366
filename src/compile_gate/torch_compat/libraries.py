"""Tells the files of installed libraries from the project's, also outside an environment's own folder of packages."""

import csv
import functools
import importlib.metadata
import os
import sys
from pathlib import Path

from compile_gate.schema.inputs import is_installed


@functools.cache
def _files_installed_in(folder: Path) -> frozenset[str]:
    """Return the files that an installer has put into a folder, as paths relative to it.

    Only a wheel's RECORD counts. An editable install's egg-info lists the project's own files.
    """
    distributions = map(importlib.metadata.Distribution.at, folder.glob("*.dist-info"))
    records = (distribution.read_text("RECORD") or "" for distribution in distributions)
    return frozenset(row[0] for text in records for row in csv.reader(text.splitlines()) if row)


def installed_path(file: str) -> str | None:
    """Return an installed file's path from its top-level package on, or None if the file is not installed.

    `pip install --target` installs into any folder, which `PYTHONPATH` then names. The project's own files may lie
    there too.
    """
    if is_installed(file):
        return file.rpartition(f"-packages{os.sep}")[2]
    for folder in (Path(entry) for entry in sys.path if isinstance(entry, str)):  # Python ignores other entries
        path = file.removeprefix(f"{folder}{os.sep}")
        if path != file and path in _files_installed_in(folder):
            return path
    return None
