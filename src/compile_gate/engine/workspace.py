"""Opens and cleans up the resources of a run: a scratch folder, the caches and the worker launcher."""

import dataclasses
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from compile_gate.config.project import Project
from compile_gate.engine import plugin_catalogue
from compile_gate.engine.cache import Cache, open_cache
from compile_gate.engine.heartbeat import Heartbeat
from compile_gate.engine.options import Options
from compile_gate.engine.workers import free_memory
from compile_gate.engine.workers.device import cores
from compile_gate.engine.workers.launcher import Launcher
from compile_gate.schema.plugins import PluginCatalogue

_BYTES_PER_JOB = 4 * 2**30  # two workers, and the C++ compiler
_MAX_JOBS = 16  # on one device


@dataclass(frozen=True)
class Workspace:
    """The settings and resources that a whole run shares. Setting `stop` cancels the run."""

    project: Project
    options: Options
    scratch: Path
    cache: Cache
    launcher: Launcher
    stop: threading.Event
    jobs: int  # how many cases may compile at once
    heartbeat: Heartbeat
    began_ns: int  # when the run began, by the file system's clock, so that it can be compared with mtimes
    plugins: PluginCatalogue


@contextmanager
def _stopping_on_signals(stop: threading.Event) -> Iterator[None]:
    """Set `stop` on SIGINT, SIGTERM or SIGHUP, until the block ends.

    An ignored SIGHUP, as under `nohup`, stays ignored. Outside the main thread this does nothing.
    """
    numbers = []
    if threading.current_thread() is threading.main_thread():
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def open_workspace(project: Project, options: Options) -> Iterator[Workspace]:
    """Yield the workspace of one run, and afterwards stop its workers and remove its scratch folder."""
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
        plugins = plugin_catalogue.load(project, launcher)
        if not plugins.problems:  # otherwise the flags may name a check of the plugin that failed
            options.check_flags.validate(plugins.checks)
        options = dataclasses.replace(options, checks=options.checks | options.check_flags.select(plugins.checks))
        jobs = options.jobs
        if not jobs:
            fitting_in_memory = free_memory.host_bytes() // _BYTES_PER_JOB
            jobs = max(1, min(cores(), fitting_in_memory))
            if options.device != "all":
                jobs = min(jobs, _MAX_JOBS)
        yield Workspace(project, options, scratch, cache, launcher, stop, jobs, Heartbeat(), began_ns, plugins)
