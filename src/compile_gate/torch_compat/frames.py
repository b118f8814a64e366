"""Helpers that find the user's own line in a stack, and format frames and exceptions for messages."""

import dataclasses
import functools
import linecache
import os
import re
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from compile_gate.schema.measurement import Event
from compile_gate.text.masking import mask_message
from compile_gate.text.wording import quote
from compile_gate.torch_compat import autograd, logs
from compile_gate.torch_compat.libraries import installed_path

Frame = logs.Frame
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
GATE = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = (_TORCH, GATE, sysconfig.get_path("stdlib") + os.sep)
_root = Path.cwd()
_gate_folders: list[str] = []


def set_root(root: Path) -> None:
    """Set the project's root, to which reported paths are relative."""
    global _root
    _root = root


def root() -> Path:
    return _root


def add_gate_folder(folder: Path) -> None:
    """Count the files in this folder as the gate's own, as the copy of its `sitecustomize.py` is."""
    _gate_folders.append(f"{folder}{os.sep}")
    is_library.cache_clear()


def _is_temporary(file: str) -> bool:
    """Whether a library wrote this code to a temporary file, as PyTorch Geometric does under a new name in every run.

    A script or suite that the user keeps in the temporary folder puts that folder on `sys.path`.
    """
    folder = tempfile.gettempdir()
    users_folders = (os.path.realpath(str(entry)) for entry in (_root, *sys.path))
    return Path(file).parent == Path(folder) and os.path.realpath(folder) not in users_folders


@functools.cache
def is_library(file: str) -> bool:
    """Whether a file is not the user's: an installed package, torch, the gate, Python or generated code."""
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "<")
    prefixes = (*_LIBRARIES, *_gate_folders, generated, "<")
    return file.startswith(prefixes) or bool(installed_path(file)) or not Path(file).is_file() or _is_temporary(file)


@functools.cache
def is_model_code(file: str) -> bool:
    """Whether a file may hold model code: the project's own, or that of a library such as transformers.

    torch, the gate, Python's standard library and generated code do not count.
    """
    in_a_library = bool(installed_path(file)) and not file.startswith((_TORCH, GATE, "<"))
    return in_a_library or not is_library(file)


def in_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def live() -> list[Frame]:
    """Return the current stack, outermost frame first.

    A backward on a GPU runs on a thread of its own. There, the stack of the backward's caller is put in front.
    """
    # This function's own frame is left out. In its own variable it would form a cycle, which would keep the tensors of
    # all callers alive until the next garbage collection, and with them the outputs of CUDA graphs.
    stack = [*traceback.walk_stack(sys._getframe(1)), *autograd.waiting_stack()]
    return [(frame.f_code.co_filename, line) for frame, line in reversed(stack)]


def loaded_files() -> list[str]:
    """Return the file of each module that has been imported."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def by_suffix(short: str) -> str | None:
    """Return the user's imported file whose path torch abbreviated to `short`, if there is one."""
    return next((file for file in loaded_files() if file.endswith(short) and not is_library(file)), None)


def own(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame in the project, or else the innermost one that is not in a library."""
    candidates = [frame for frame in reversed(stack) if not is_library(frame[0])]
    for file, line in candidates:
        if Path(file).absolute().is_relative_to(_root):
            return file, line
    return next(iter(candidates), None)


def relative(file: str) -> str:
    """Return a path relative to the project's root."""
    return os.path.relpath(file, _root)


def shorten(frame: Frame) -> str:
    """Return a frame as "file:line", with a short path.

    A library's path loses the folder of the environment. Any other path is relative to the project's root.
    """
    if not is_library(frame[0]):
        return f"{relative(frame[0])}:{frame[1]}"
    path = installed_path(frame[0]) or re.split(r"lib/python[0-9.]+/", frame[0])[-1]
    return f"{path}:{frame[1]}"


def event(
    stack: Sequence[Frame],
    kind: str,
    *,
    operation: str = "",
    count: float = 1,
    internal: bool = False,
    details: Iterable[str] = (),
) -> Event:
    """Return an event at the user's innermost frame. `stack` has its outermost frame first."""
    unplaced = Event(kind=kind, operation=operation, count=count, internal=internal, details=tuple(details))
    frame = own(stack)
    if frame is None:
        return unplaced
    file, line = frame
    code = linecache.getline(file, line).strip()[:200]
    return dataclasses.replace(unplaced, file=relative(file), line=line, code=code)


def event_at(frame: Frame | None, kind: str, *, count: float = 1) -> Event:
    """Return an event at one of the user's lines, or without a place if `frame` is None."""
    if frame is None:
        return event([], kind, count=count)
    return event([frame], kind, count=count)


def of_exception(error: BaseException, kind: str = "raised", details: Iterable[str] = ()) -> Event:
    """Return an event at the user's line that led to an exception."""
    stack = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        stack.append((error.filename, error.lineno or 0))
    # Dynamo and the CUDA graph manager put the user's stack into the message.
    return event([*stack, *logs.frames_in(str(error))], kind, details=details)


def print_traceback(error: BaseException) -> None:
    """Print an exception to stderr, with secrets masked and without the gate's own outer frames.

    Only the end of a worker's log is kept, and those frames would push the user's output out of it.
    """
    summary = traceback.TracebackException.from_exception(error)
    first = next((index for index, frame in enumerate(summary.stack) if not frame.filename.startswith(GATE)), 0)
    del summary.stack[:first]
    sys.stderr.write(mask_message("".join(summary.format())))  # the suite may have set variables that the gate lacks


def headline(text: str) -> str:
    """Return the start of an error message on one line, without secrets or the advice that torch appends."""
    text = re.split(r"\n\s*(?:from user code|Set TORCH|Hint:|Stack trace:)", mask_message(text).strip())[0]
    text = " ".join(text.replace(f"{_root}{os.sep}", "").split())
    if len(text) > 300:
        return f"{text[:299]}…"
    return text


def quoted(error: BaseException) -> str:
    """Return an exception's type and the start of its text, quoted for use in a message."""
    return quote(headline(f"{type(error).__name__}: {error}"))
