"""What is built from sources and kept out of git: building the base's own, and seeing where it has none."""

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

_CODE = ("*.py", "*.so", "*.so.*", "*.dylib", "*.pt2", "*.cubin", "*.fatbin", "*.ptx")
_VERSION_STAMPS = ("_version.py", "version.py")
_NO_INPUT_OF_A_BUILD = ("*.md", "*.rst", "*.ipynb", "LICENSE*", "gate_*.py", "test_*.py", "compile-gate.toml")
_SHOWN = 3


def build(command: Sequence[str], folder: Path, timeout_s: float, stop: threading.Event) -> None:
    """Run the project's command, with the gate's own Python first on the path."""
    environment, log = without_secrets(), Log()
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
    while (code := process.poll()) is None and time.monotonic() < deadline and not stop.wait(0.1):
        pass
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    if stop.is_set():
        raise Cancelled
    if code != 0:
        ended = f"timed out after {timeout_s:g} s" if code is None else f"ended with code {code}"
        last_lines = " ".join(log.text(1.0).strip().splitlines()[-_SHOWN:])
        message = f"`build_base` {ended}" + (f": {quote(last_lines)}" if last_lines else ".")
        raise WorkerError(WorkerFailure(kind="error", message=message), "building the base revision", log.text())


def _named(path: Path, patterns: Iterable[str]) -> bool:
    return any(matches(pattern, path.name) for pattern in patterns)


def _some(paths: Iterable[Path], top: Path) -> str:
    names = sorted(os.path.relpath(path, top) for path in paths)
    return listed([*map(quote, names[:_SHOWN]), *([f"{len(names) - _SHOWN} more"] if names[_SHOWN:] else [])])


def withheld(paths: Iterable[Path], layout: Checkout) -> str:
    """Say why the base lacks these files of the working tree's."""
    return (
        f"It was not given {_some(paths, layout.folder)}: too large to copy, and this system cannot keep it from "
        "writing there. Mount such data read-only, or name it by an absolute path."
    )


def doubt(layout: Checkout, top: Path, changed: Mapping[Path, str], inputs: Inputs) -> str:
    """Why a worker of the base that read `inputs` may not have run the base's own work; or nothing.

    `changed` holds the files of the working tree, `top`, that differ from the base's, each with git's letter.
    """
    read = {Path(file) for file in (*inputs.sources, *inputs.files) if not is_installed(file)}
    if pointers := read & layout.lacking:
        return f"It read {_some(pointers, layout.folder)}, of which this clone has only the pointer into Git LFS."
    if missed := layout.mirror.withheld & {place for path in read for place in (path, *path.parents)}:
        return withheld(missed, layout)
    loaded = (path.resolve() for path in read if _named(path, _CODE) and not _named(path, _VERSION_STAMPS))
    code = {layout.mirror.originals.get(path, path) for path in loaded}
    not_built = {folder.resolve() for folder in (Path(sys.prefix), *layout.writable)}  # Python's, and the gate's cache
    built = (path for path in code if not_built.isdisjoint(path.parents))
    borrowed = [path for path in built if not layout.shared.isdisjoint((path, *path.parents))]
    imported = {top / os.path.relpath(file, layout.folder) for file in inputs.sources}
    sources = [
        path
        for path, letter in changed.items()
        if path not in imported
        and not (letter == "A" and path.suffix == ".py")  # it is used only if another file changed too
        and not _named(path, _NO_INPUT_OF_A_BUILD)
        and not any(part.startswith(".") for part in path.relative_to(top).parts)
    ]
    if not borrowed or not sources:
        return ""
    return (
        f"It loaded {_some(borrowed, top)}, which git ignores and the base shares with the working tree, "
        f"and {_some(sources, top)} changed. Set `build_base` to a command that builds the base's own."
    )
