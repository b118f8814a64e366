"""From stacks to the user's own line."""

import functools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from compile_gate.schema.inputs import is_installed
from compile_gate.schema.measurement import Event
from compile_gate.text.masking import mask_message
from compile_gate.text.wording import quote
from compile_gate.torch_compat import autograd

Frame = tuple[str, int]
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
GATE = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = (_TORCH, GATE, sysconfig.get_path("stdlib") + os.sep)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_root = Path.cwd()


def set_root(root: Path) -> None:
    global _root
    _root = root


@functools.cache
def is_library(file: str) -> bool:
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "<")
    return is_installed(file) or file.startswith((*_LIBRARIES, generated, "<")) or not Path(file).is_file()


@functools.cache
def is_model_code(file: str) -> bool:
    """The project's own, or a library's such as transformers; but not torch, the gate, Python or generated code."""
    in_a_library = is_installed(file) and not file.startswith((_TORCH, GATE, "<"))
    return in_a_library or not is_library(file)


def in_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def live() -> list[Frame]:
    """The stack, outermost frame first. A GPU's backward has a thread of its own, so its caller's is put before."""
    stack = [*traceback.walk_stack(sys._getframe()), *autograd.waiting_stack()]
    return [(frame.f_code.co_filename, line) for frame, line in reversed(stack)]


def in_text(text: str) -> list[Frame]:
    return [(file, int(line)) for file, line in _FRAME.findall(text)]


def loaded_files() -> list[str]:
    """The file of each module that has been imported."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def by_suffix(short: str) -> str | None:
    """The loaded file of the user's that torch abbreviated to `short`."""
    return next((file for file in loaded_files() if file.endswith(short) and not is_library(file)), None)


def own(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame in the project, else the innermost in code that is not installed."""
    candidates = [frame for frame in reversed(stack) if not is_library(frame[0])]
    inside = (frame for frame in candidates if Path(frame[0]).absolute().is_relative_to(_root))
    return next(inside, candidates[0] if candidates else None)


def relative(file: str) -> str:
    return os.path.relpath(file, _root)


def shorten(frame: Frame) -> str:
    """A library's frame, without the path of the environment. One in a checkout is given from the project's root."""
    if not is_library(frame[0]):
        return f"{relative(frame[0])}:{frame[1]}"
    return f"{re.split(r'(?:site|dist)-packages/|lib/python[0-9.]+/', frame[0])[-1]}:{frame[1]}"


def event(
    stack: Sequence[Frame],
    kind: str,
    *,
    operation: str = "",
    count: float = 1,
    internal: bool = False,
    details: Iterable[str] = (),
) -> Event:
    """An event at the user's innermost frame of a stack, outermost frame first."""
    frame = own(stack)
    return Event(
        kind=kind,
        operation=operation,
        count=count,
        internal=internal,
        details=tuple(details),
        file=relative(frame[0]) if frame else None,
        line=frame[1] if frame else None,
        code=linecache.getline(*frame).strip()[:200] if frame else "",
    )


def of_exception(error: BaseException, kind: str = "raised", details: Iterable[str] = ()) -> Event:
    stack = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        stack.append((error.filename, error.lineno or 0))
    # Dynamo and the CUDA graph manager put the user's stack into the message.
    return event([*stack, *in_text(str(error))], kind, details=details)


def print_traceback(error: BaseException) -> None:
    """Without the gate's own frames above the user's, which would crowd their output out of the log's end."""
    told = traceback.TracebackException.from_exception(error)
    first = next((index for index, frame in enumerate(told.stack) if not frame.filename.startswith(GATE)), 0)
    del told.stack[:first]
    sys.stderr.write(mask_message("".join(told.format())))  # the suite may have set variables that the gate lacks


def headline(text: str) -> str:
    """The start of a long error message, without the advice that torch appends."""
    text = re.split(r"\n\s*(?:from user code|Set TORCH|Hint:|Stack trace:)", mask_message(text).strip())[0]
    text = " ".join(text.replace(f"{_root}{os.sep}", "").split())
    return text if len(text) <= 300 else f"{text[:299]}…"


def quoted(error: BaseException) -> str:
    """An exception, for use in a message."""
    return quote(headline(f"{type(error).__name__}: {error}"))
