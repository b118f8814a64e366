"""What a suite or a build has read, so that a later run can tell whether any of it has changed."""

import dataclasses
import os
from collections.abc import Iterable

from compile_gate.schema.record import Record


class Inputs(Record):
    """Paths are absolute."""

    files: tuple[str, ...] = ()  # installed modules, native libraries and data; also paths that were only asked about
    sources: tuple[str, ...] = ()  # the project's modules, unless they were also read as files
    ran: tuple[tuple[str, int], ...] = ()  # the file and first line of each of their functions that ran or was traced
    folders: tuple[str, ...] = ()  # whose entries were listed
    module_folders: tuple[str, ...] = ()  # in which Python looked for modules
    variables: tuple[str, ...] = ()  # of the environment
    scanned: tuple[str, ...] = ()  # the files whose code may go through the whole environment
    unseen: tuple[str, ...] = ()  # the ways in which it may have read more, such as through another program


def combined(parts: Iterable[Inputs]) -> Inputs:
    parts = list(parts)
    names = [field.name for field in dataclasses.fields(Inputs)]
    return Inputs(**{name: tuple(sorted({each for part in parts for each in getattr(part, name)})) for name in names})


def is_installed(path: str | os.PathLike[str]) -> bool:
    """Whether it is a folder of installed packages, or lies in one."""
    return not {"site-packages", "dist-packages"}.isdisjoint(os.fspath(path).split(os.sep))  # noqa: PTH206
