"""A record of what a suite or a build has read, so that a later run can tell whether any of it has changed."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from compile_gate.schema.record import Record


class Inputs(Record):
    """The files, folders and environment variables that were read. Paths are absolute."""

    files: tuple[str, ...] = ()  # installed modules, native libraries and data; also paths that were only looked up
    sources: tuple[str, ...] = ()  # the project's modules, unless they were also read as files
    ran: tuple[tuple[str, int], ...] = ()  # the file and first line of each of their functions that ran or was traced
    folders: tuple[str, ...] = ()  # folders whose entries were listed
    module_folders: tuple[str, ...] = ()  # folders in which Python looked for modules
    variables: tuple[str, ...] = ()  # names of environment variables
    scanned: tuple[str, ...] = ()  # the files whose code may iterate over all environment variables
    unseen: tuple[str, ...] = ()  # ways in which more may have been read unobserved, such as by another program


def combined(parts: Iterable[Inputs]) -> Inputs:
    """Return the union of several `Inputs`."""
    parts = list(parts)
    fields = {}
    for field in dataclasses.fields(Inputs):
        entries: set[Any] = set()
        for part in parts:
            entries.update(getattr(part, field.name))
        fields[field.name] = tuple(sorted(entries))
    return Inputs(**fields)


def is_installed(path: str | os.PathLike[str]) -> bool:
    """Whether the path is a folder of installed packages, or lies in one."""
    return not {"site-packages", "dist-packages"}.isdisjoint(os.fspath(path).split(os.sep))  # noqa: PTH206
