"""The observer of the files, folders and environment variables that a process reads."""

import cProfile
import functools
import inspect
import multiprocessing.process
import operator
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from compile_gate.schema.inputs import Inputs, is_installed
from compile_gate.torch_compat import dynamo, frames
from compile_gate.torch_compat.patches import replace

_LISTING = ("os.listdir", "os.scandir")
_RUNNING = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_EVENTS = frozenset({"open", "socket.connect", "sqlite3.connect", "os.fork", *_LISTING, *_RUNNING})
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")  # they are part of the code around them
_OTHER_PROCESS = "it started another Python process"


def _is_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not is_installed(file)


def _calling_line() -> tuple[str, int]:
    """Return the file and line of the nearest caller outside this module and the standard library."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or _is_standard_library(frame.f_code.co_filename)):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _called_by_project(callers: list[str]) -> bool:
    """Whether the nearest caller outside the standard library is the project's own code."""
    if callers and "importlib" in callers[0]:
        return False
    outside = (file for file in callers if not _is_standard_library(file))
    return not frames.is_library(next(outside, "<"))


def _native_libraries() -> set[str]:
    """Return every file that is mapped into the process: native libraries, and memory-mapped data too."""
    with suppress(OSError):
        return set(re.findall(r"(?m) (/.*)(?<! \(deleted\))$", os.fsdecode(Path("/proc/self/maps").read_bytes())))
    return set()


def loaded() -> Inputs:
    """Return the modules and native libraries that the process has loaded. This needs no `InputWatch`."""
    modules = {file for file in frames.loaded_files() if file.startswith(os.sep)}
    sources = {file for file in modules if file.endswith(".py") and not frames.is_library(file)}
    return Inputs(files=tuple((modules | _native_libraries()) - sources), sources=tuple(sources))


def _working_folder() -> str:
    """Return the working folder, or the root folder if that was deleted.

    A process whose working folder was deleted can still open files by their absolute paths.
    """
    try:
        return os.getcwd()  # noqa: PTH109
    except FileNotFoundError:
        return os.sep


class InputWatch:
    """An observer of what a process reads, which finds the files through Python's audit events.

    An audit hook cannot be removed, so create only one of these in a process.
    """

    def __init__(self) -> None:
        self._heard: list[tuple[str, tuple[Any, ...], str, list[str]]] = []
        self._probed: set[str] = set()
        self._variables: set[str] = set()
        self._scanned: set[str] = set()
        self._unseen: set[str] = set()
        self._ran_in_threads: dict[int, CodeType] = {}  # by id, since identical code in two files compares equal
        self._follows_threads = True
        self._profiler = cProfile.Profile(subcalls=False, builtins=False)
        # Outside `watching`, the hook calls a C function, which adds almost nothing to the timed calls.
        self._hook: Any = functools.partial(operator.is_)
        dynamo.never_compile(_working_folder)
        dynamo.never_compile(InputWatch._hear)
        dynamo.never_compile(InputWatch._note_call)
        sys.addaudithook(self._hook)
        threading.setprofile(self._note_call)  # cProfile sees only its own thread, and only between its start and end

    def _note_call(self, frame: FrameType, event: str, _: object) -> None:
        """Record a function that runs in another thread. This is the profile hook of new threads."""
        if not self._follows_threads:
            sys.setprofile(None)
        elif event == "call":
            self._ran_in_threads[id(frame.f_code)] = frame.f_code

    def stop_following_threads(self) -> None:
        """Remove the profile hook from every thread, since it would slow down compiles and timed calls."""
        self._follows_threads = False
        threading.setprofile(None)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        """Store a relevant audit event, with the working folder and the files of its nearest callers."""
        if event in _EVENTS:
            callers: list[str] = []
            frame = sys._getframe().f_back
            while frame and len(callers) < 12:
                callers.append(frame.f_code.co_filename)
                frame = frame.f_back
            if event == "socket.connect":
                args = args[1:]  # keep the address, and let the socket go
            self._heard.append((event, args, _working_folder(), callers))

    def _watch_paths(self, undo: ExitStack) -> None:
        """Record the paths that are passed to `os.stat`, for which there is no audit event."""
        stat = os.stat

        def watched_stat(path: Any, *args: Any, **kwargs: Any) -> os.stat_result:
            if isinstance(path, (str, os.PathLike)) and not kwargs.get("dir_fd"):
                self._probed.add(os.path.normpath(os.path.join(_working_folder(), os.fsdecode(path))))  # noqa: PTH118
            return stat(path, *args, **kwargs)

        replace(undo, os, "stat", watched_stat)

    def _watch_variables(self, undo: ExitStack) -> None:
        """Record the environment variables that are read by name, and the files that scan them all.

        This covers `os.environb` too.
        """
        environ: Any = type(os.environ)
        get = environ.__getitem__
        scanning_lines: set[tuple[str, int]] = set()

        def watched_get(table: Any, name: Any) -> Any:
            # A scan also reads each value by name, but that does not show that the code uses this variable.
            if isinstance(name, (str, bytes)) and _calling_line() not in scanning_lines:
                self._variables.add(os.fsdecode(name))
            return get(table, name)

        def watched(scan: Callable[[Any], object]) -> Callable[[Any], object]:
            def watched_scan(table: Any) -> object:
                file, line = _calling_line()
                scanning_lines.add((file, line))
                # torch and the gate copy the environment for child processes. Their settings count for every case.
                if not frames.in_torch(file) and not file.startswith(frames.GATE):
                    self._scanned.add(file)
                return scan(table)

            return watched_scan

        replace(undo, environ, "__getitem__", watched_get)
        for method in ("__iter__", "__len__", "__repr__"):
            replace(undo, environ, method, watched(getattr(environ, method)))

    def _watch_processes(self, undo: ExitStack) -> None:
        """Record when `multiprocessing` spawns a process, for which there is no audit event."""
        start = multiprocessing.process.BaseProcess.start

        def watched_start(process: Any) -> None:
            self._unseen.add(_OTHER_PROCESS)
            start(process)

        replace(undo, multiprocessing.process.BaseProcess, "start", watched_start)

    @contextmanager
    def watching(self, *, lookups: bool) -> Iterator[None]:
        """Record the audit events of this block.

        If `lookups` is set, also record environment variables, `os.stat` calls and new processes. Dynamo would trace
        those hooks, so it must not run in such a block.
        """
        with ExitStack() as undo:
            undo.callback(self._hook.__setstate__, (operator.is_, (), {}, None))
            self._hook.__setstate__((self._hear, (), {}, None))
            if lookups:
                self._watch_paths(undo)
                self._watch_variables(undo)
                self._watch_processes(undo)
            yield

    def noting_functions(self) -> cProfile.Profile:
        """Return a context that records which functions run. Do not compile in it: that takes 50% longer."""
        return self._profiler

    def read(self, traced: Iterable[CodeType] = ()) -> Inputs:
        """Return everything that the process has read so far.

        `traced` is the code that Dynamo traced without running it.
        """
        code_files = loaded()
        sources = set(code_files.sources)
        files = {*code_files.files, *self._probed} - sources
        called = (entry.code for entry in self._profiler.getstats() if isinstance(entry.code, CodeType))
        ran = (*called, *traced, *self._ran_in_threads.copy().values())
        functions = (
            code for code in ran if code.co_flags & inspect.CO_OPTIMIZED and code.co_name not in _COMPREHENSIONS
        )
        folders, unseen = set(), set(self._unseen)
        searched = {entry for entry in sys.path_importer_cache if not is_installed(entry)}
        for event, args, cwd, callers in self._heard:
            if event == "socket.connect":
                if isinstance(args[0], tuple):
                    unseen.add("it opened a network connection")
            elif event == "os.fork":
                unseen.add(_OTHER_PROCESS)
            elif event in _RUNNING:
                if _called_by_project(callers):
                    unseen.add("it ran another program")
            elif not isinstance(args[0], int):  # a descriptor's file was recorded when it was opened
                path = os.path.normpath(Path(cwd, os.fsdecode(args[0] or ".")))
                if event in _LISTING:
                    if path not in searched or _called_by_project(callers):
                        folders.add(path)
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
            scanned=tuple(self._scanned),
            unseen=tuple(unseen),
        )
