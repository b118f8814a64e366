"""What a run holds from its start to its end: a scratch folder, the caches and the launcher."""

import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from compile_gate.config.project import Project
from compile_gate.engine.cache import Cache, open_cache
from compile_gate.engine.heartbeat import Heartbeat
from compile_gate.engine.options import Options
from compile_gate.engine.workers.device import cores
from compile_gate.engine.workers.launcher import Launcher

_BYTES_PER_JOB = 4 * 2**30  # two workers, and the C++ compiler
_MAX_JOBS = 8


@dataclass(frozen=True)
class Workspace:
    project: Project
    options: Options
    scratch: Path
    cache: Cache
    launcher: Launcher
    stop: threading.Event
    jobs: int  # how many cases may compile at once
    heartbeat: Heartbeat
    began_ns: int  # by the clock that stamps files


@contextmanager
def _stopping_on_signals(stop: threading.Event) -> Iterator[None]:
    numbers: tuple[int, ...] = (
        (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    )
    numbers = tuple(each for each in numbers if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN)
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def open_workspace(project: Project, options: Options) -> Iterator[Workspace]:
    stop = threading.Event()
    with ExitStack() as stack:
        stack.enter_context(_stopping_on_signals(stop))
        scratch = Path(tempfile.mkdtemp(prefix="compile-gate-")).resolve()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        began_ns = scratch.stat().st_mtime_ns
        cache = stack.enter_context(open_cache(project.config.cache_size, scratch / "cache"))
        compiled = scratch / "compiled" if options.cold else cache.compiled
        launcher = Launcher(scratch, compiled, options.device, project.config.import_timeout / 1e6, stop)
        stack.callback(launcher.close)
        jobs = options.jobs or max(1, min(cores(), psutil.virtual_memory().available // _BYTES_PER_JOB, _MAX_JOBS))
        yield Workspace(project, options, scratch, cache, launcher, stop, jobs, Heartbeat(), began_ns)
