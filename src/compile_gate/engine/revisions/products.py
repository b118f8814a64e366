"""Handles build products that git ignores: builds the base revision's own, and detects when it used the change's."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from compile_gate.engine.revisions.layout import Checkout
from compile_gate.engine.workers.launcher import without_secrets
from compile_gate.engine.workers.process import Cancelled, Log, WorkerError
from compile_gate.schema.cases import matches
from compile_gate.schema.inputs import Inputs, is_installed
from compile_gate.schema.protocol import WorkerFailure
from compile_gate.text.wording import listed, quote

_CODE_FILES = ("*.py", "*.so", "*.so.*", "*.dylib", "*.pt2", "*.cubin", "*.fatbin", "*.ptx")
_VERSION_FILES = ("_version.py", "version.py")
_NOT_BUILD_INPUTS = ("*.md", "*.rst", "*.ipynb", "LICENSE*", "gate_*.py", "test_*.py", "compile-gate.toml")
_MAX_SHOWN = 3


def build(command: Sequence[str], folder: Path, timeout_s: float, stop: threading.Event) -> None:
    """Run the project's `build_base` command, with the gate's own Python first on `PATH`."""
    environment = without_secrets()
    log = Log()
    environment["PWD"] = str(folder)
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment.get("PATH", os.defpath)])
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log.sink,
            stderr=log.sink,
            start_new_session=True,
        )
    finally:
        os.close(log.sink)
    deadline = time.monotonic() + timeout_s
    code = process.poll()
    while code is None and time.monotonic() < deadline and not stop.wait(0.1):
        code = process.poll()
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    if stop.is_set():
        raise Cancelled
    if code != 0:
        message = f"`build_base` ended with code {code}"
        if code is None:
            message = f"`build_base` timed out after {timeout_s:g} s"
        last_lines = " ".join(log.text(1.0).strip().splitlines()[-_MAX_SHOWN:])
        if last_lines:
            message += f": {quote(last_lines)}"
        else:
            message += "."
        raise WorkerError(WorkerFailure(kind="error", message=message), "building the base revision", log.text())


def _name_matches(path: Path, patterns: Iterable[str]) -> bool:
    """Whether the file's name matches any of the patterns."""
    return any(matches(pattern, path.name) for pattern in patterns)


def _list_paths(paths: Iterable[Path], top: Path) -> str:
    """Return the first few paths, relative to `top`, as text for a message, with a count of the rest."""
    names = sorted(os.path.relpath(path, top) for path in paths)
    shown = [quote(name) for name in names[:_MAX_SHOWN]]
    if len(names) > _MAX_SHOWN:
        shown.append(f"{len(names) - _MAX_SHOWN} more")
    return listed(shown)


def withheld(paths: Iterable[Path], layout: Checkout) -> str:
    """Return a message that says why the base revision was not given these files of the working tree."""
    return (
        f"It was not given {_list_paths(paths, layout.folder)}: too large to copy, and this system cannot keep it from "
        "writing there. Mount such data read-only, or name it by an absolute path."
    )


def _shared_builds(layout: Checkout, read: Iterable[Path]) -> list[Path]:
    """Return the code files among `read` that git ignores and that the base shares with the working tree."""
    loaded = set()
    for path in read:
        if _name_matches(path, _CODE_FILES) and not _name_matches(path, _VERSION_FILES):
            resolved = path.resolve()
            loaded.add(layout.mirror.originals.get(resolved, resolved))
    not_built = {folder.resolve() for folder in (Path(sys.prefix), *layout.writable)}  # Python's, and the gate's cache
    built = (path for path in loaded if not_built.isdisjoint(path.parents))
    return [path for path in built if not layout.shared.isdisjoint((path, *path.parents))]


def _may_be_a_build_input(path: Path, letter: str, top: Path) -> bool:
    """Whether a changed file, which has this status letter in git, may affect what a build produces."""
    if letter == "A" and path.suffix == ".py":  # a new module is used only if another file changed too
        return False
    if _name_matches(path, _NOT_BUILD_INPUTS):
        return False
    is_hidden = any(part.startswith(".") for part in path.relative_to(top).parts)
    return not is_hidden


def doubt(layout: Checkout, top: Path, changed: Mapping[Path, str], inputs: Inputs) -> str:
    """Return why a worker of the base revision may not have run the base's own code and data, or an empty string.

    `inputs` is what the worker read. `changed` holds the files of the working tree, `top`, that differ from the base's,
    each with git's status letter.
    """
    read = {Path(file) for file in (*inputs.sources, *inputs.files) if not is_installed(file)}
    pointers = read & layout.lacking
    if pointers:
        return f"It read {_list_paths(pointers, layout.folder)}, of which this clone has only the pointer into Git LFS."
    read_with_folders = {place for path in read for place in (path, *path.parents)}
    missed = layout.mirror.withheld & read_with_folders
    if missed:
        return withheld(missed, layout)
    shared_builds = _shared_builds(layout, read)
    imported = {top / os.path.relpath(file, layout.folder) for file in inputs.sources}
    sources = []
    for path, letter in changed.items():
        if path not in imported and _may_be_a_build_input(path, letter, top):
            sources.append(path)
    if not shared_builds or not sources:
        return ""
    return (
        f"It loaded {_list_paths(shared_builds, top)}, which git ignores and the base shares with the working tree, "
        f"and {_list_paths(sources, top)} changed. Set `build_base` to a command that builds the base's own."
    )
