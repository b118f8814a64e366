"""Watching which files, folders and environment variables a process reads."""

import cProfile
import functools
import inspect
import operator
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any

from compile_gate.measure import frames
from compile_gate.measure.internals import dynamo
from compile_gate.measure.internals.patches import replace
from compile_gate.records.inputs import Inputs, is_installed

_LISTING = ("os.listdir", "os.scandir")
_RUNNING = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_EVENTS = frozenset({"open", "socket.connect", "sqlite3.connect", *_LISTING, *_RUNNING})
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


def _asked_by_the_user(callers: list[str]) -> bool:
    """Whether the nearest caller outside the standard library is the project's own code."""
    if callers and "importlib" in callers[0]:
        return False
    outside = (file for file in callers if is_installed(file) or not file.startswith(_STANDARD_LIBRARY))
    return not frames.is_library(next(outside, "<"))


def _native_libraries() -> set[str]:
    """All that is mapped into the process, which includes data that native code reads that way."""
    with suppress(OSError):
        return set(re.findall(r"(?m) (/.*)(?<! \(deleted\))$", os.fsdecode(Path("/proc/self/maps").read_bytes())))
    return set()


def loaded() -> Inputs:
    """The code that the process has loaded, which needs no watch."""
    modules = {file for file in frames.loaded_files() if file.startswith(os.sep)}
    sources = {file for file in modules if file.endswith(".py") and not frames.is_library(file)}
    return Inputs(files=tuple((modules | _native_libraries()) - sources), sources=tuple(sources))


class InputWatch:
    """Python's audit events give the files. A hook for them cannot be removed, so there is one watch for a process."""

    def __init__(self) -> None:
        self._heard: list[tuple[str, tuple[Any, ...], str, list[str]]] = []
        self._probed: set[str] = set()
        self._variables: set[str] = set()
        self._profiler = cProfile.Profile(subcalls=False, builtins=False)
        # Between watches the hook is a function written in C, which costs the timed calls nothing to speak of.
        self._hook: Any = functools.partial(operator.is_)
        dynamo.never_compile(InputWatch._hear)
        sys.addaudithook(self._hook)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            callers: list[str] = []
            frame = sys._getframe().f_back
            while frame and len(callers) < 12:
                callers.append(frame.f_code.co_filename)
                frame = frame.f_back
            self._heard.append((event, args[1:] if event == "socket.connect" else args, os.getcwd(), callers))  # noqa: PTH109

    def _watch_lookups(self, undo: ExitStack) -> None:
        environ: Any = type(os.environ)
        stat, get, iterate = os.stat, environ.__getitem__, environ.__iter__
        copying: set[str] = set()  # reading the whole environment, as for a child process, singles out no variable

        def watched_stat(path: Any, *args: Any, **kwargs: Any) -> os.stat_result:
            if isinstance(path, (str, os.PathLike)) and not kwargs.get("dir_fd"):
                self._probed.add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
            return stat(path, *args, **kwargs)

        def watched_get(table: Any, name: Any) -> Any:
            if name in copying:
                copying.discard(name)
            elif isinstance(name, str):
                self._variables.add(name)
            return get(table, name)

        def watched_iterate(table: Any) -> Iterator[Any]:
            names = list(iterate(table))
            copying.update(names)
            return iter(names)

        replace(undo, os, "stat", watched_stat)
        replace(undo, environ, "__getitem__", watched_get)
        replace(undo, environ, "__iter__", watched_iterate)

    @contextmanager
    def watching(self, *, lookups: bool) -> Iterator[None]:
        """`lookups` adds variables and questions about paths. Dynamo would trace those hooks, so it must not run."""
        with ExitStack() as undo:
            undo.callback(self._hook.__setstate__, (operator.is_, (), {}, None))
            self._hook.__setstate__((self._hear, (), {}, None))
            if lookups:
                self._watch_lookups(undo)
            yield

    def noting_functions(self) -> cProfile.Profile:
        """A context in which the functions that run are noted. It would slow a compile down by half."""
        return self._profiler

    def read(self, traced: Iterable[CodeType] = ()) -> Inputs:
        """All that the process has read so far. `traced` is the code that Dynamo read without running it."""
        code_files = loaded()
        sources = set(code_files.sources)
        files = {*code_files.files, *self._probed} - sources
        called = (entry.code for entry in self._profiler.getstats() if isinstance(entry.code, CodeType))
        functions = (code for code in (*called, *traced) if code.co_flags & inspect.CO_OPTIMIZED)
        folders, unseen = set(), set()
        searched = {entry for entry in sys.path_importer_cache if not is_installed(entry)}
        for event, args, cwd, callers in self._heard:
            if event == "socket.connect":
                unseen |= {"it opened a network connection"} if isinstance(args[0], tuple) else set()
            elif event in _RUNNING:
                unseen |= {"it ran another program"} if _asked_by_the_user(callers) else set()
            elif not isinstance(args[0], int):  # a descriptor was noted when it was opened
                path = os.path.normpath(Path(cwd, os.fsdecode(args[0] or ".")))
                if event in _LISTING:
                    folders |= {path} if path not in searched or _asked_by_the_user(callers) else set()
                elif path in sources and callers and "importlib._bootstrap" in callers[0]:
                    continue
                elif event != "open" or args[2] & os.O_ACCMODE != os.O_WRONLY:
                    files.add(path)
        return Inputs(
            files=tuple(file for file in files if file.startswith(os.sep) and "__pycache__" not in file),
            sources=code_files.sources,
            ran=tuple({(code.co_filename, code.co_firstlineno) for code in functions if code.co_filename in sources}),
            folders=tuple(folders),
            module_folders=tuple(searched),
            variables=tuple(self._variables),
            unseen=tuple(unseen),
        )
