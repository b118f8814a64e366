"""The fork server: a process that does the slow imports once and forks clean workers.

It outlives the gate only to clean up.
"""

import ctypes
import gc
import os
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from compile_gate.schema.protocol import Fork, Reap
from compile_gate.system import debug_log
from compile_gate.system.platforms import kill_worker
from compile_gate.worker import installed_packages
from compile_gate.worker.channel import Channel

# Options of Linux's `prctl`.
_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_CLEANUP_COMMANDS = (b"from multiprocessing.resource_tracker import", b"torch_shm_manager")
_CLEANUP_TIMEOUT_S = 4.0  # torch_shm_manager waits for two seconds before it cleans up


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _children() -> set[int]:
    """Return the ids of this process's children."""
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            after_the_name = stat.read_bytes().rpartition(b")")[2]
            parent = int(after_the_name.split()[1])
            if parent == os.getpid():
                found.add(int(stat.parent.name))
    return found


def _is_cleanup_process(pid: int) -> bool:
    """Whether the process is multiprocessing's resource tracker or torch's shared-memory manager.

    These free the semaphores and shared memory of dead processes, and then exit by themselves.
    """
    with suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        return any(name in command for name in _CLEANUP_COMMANDS)
    return False


def _kill(pid: int) -> int:
    """Kill a child process, wait for it and return its exit code."""
    kill_worker(pid)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:
        return 0


def _kill_orphans(keep: set[int]) -> None:
    """Kill all children except those in `keep` and those that free shared memory.

    This process adopts whatever a dead worker started, even a process that left the worker's session.
    """
    while True:
        orphans = [pid for pid in _children() - keep if not _is_cleanup_process(pid)]
        if not orphans:
            return
        for pid in orphans:
            _kill(pid)


def _wait_for_cleanup() -> None:
    """Give the processes that free shared memory a few seconds to exit, then kill every remaining child."""
    deadline = time.monotonic() + _CLEANUP_TIMEOUT_S
    while _children() and time.monotonic() < deadline:
        time.sleep(0.01)
        _kill_orphans(set())
    for pid in _children():
        _kill(pid)


def _become_worker(descriptor: int, log: int, request: Fork) -> NoReturn:
    """Run this forked child as a worker that prints to `log`, in a fresh interpreter if the request says so."""
    status = 1
    try:
        os.setsid()
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        _prctl(_SET_CHILD_SUBREAPER, 1)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        if request.gpu:  # to the worker it is cuda:0, so all GPUs share the compile cache, whose keys hold the index
            os.environ["CUDA_VISIBLE_DEVICES"] = request.gpu
        if request.spawn:
            os.set_inheritable(descriptor, True)
            os.execv(sys.executable, [*sys.orig_argv[:5], "worker", str(descriptor)])
        _work(descriptor)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _work(descriptor: int) -> None:
    from compile_gate.worker.requests import work

    work(Channel(descriptor), can_fork, serve)


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # it warns of threads, which `can_fork` has ruled out
        return os.fork()


def can_fork() -> bool:
    """Whether a forked child of this process could use CUDA and torch's threads, as tested in a trial child."""
    from compile_gate.torch_compat import startup

    if sys.platform != "linux" or os.environ.get("COMPILE_GATE_START") == "spawn":
        return False
    if any(thread.name != "tqdm_monitor" for thread in threading.enumerate() if thread is not threading.main_thread()):
        return False  # a child would lack that thread, and might inherit a lock that it holds
    pid = _fork()
    if pid == 0:
        try:
            os._exit(0 if startup.survived_fork() else 1)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def serve(channel: Channel) -> None:
    """Fork and reap workers until the engine closes the channel or dies."""
    _prctl(_SET_CHILD_SUBREAPER, 1)
    gc.freeze()
    live = _children()  # a suite may have started processes on import
    try:
        while True:
            request = channel.receive()
            if request is None:
                break
            if isinstance(request, Fork):
                descriptor, log = channel.receive_descriptors(2)
                pid = _fork()
                if pid == 0:
                    channel.close()
                    _become_worker(descriptor, log, request)
                os.close(descriptor)
                os.close(log)
                live.add(pid)
                channel.send("reply", pid)
            elif isinstance(request, Reap):
                code = _kill(request.pid)
                live.discard(request.pid)
                _kill_orphans(live)
                channel.send("reply", code)
    finally:
        for pid in live:
            if not _is_cleanup_process(pid):
                _kill(pid)
        _kill_orphans(set())


def prepare(scratch: str) -> None:
    """Import torch and the workers' code, and warm the compiler up."""
    gc.disable()  # imports make millions of objects and no garbage
    with installed_packages.scan_in_background(scratch):
        from compile_gate.torch_compat import startup
        from compile_gate.worker import imports, requests  # noqa: F401

        startup.warm_up()
    gc.freeze()  # or the next allocation would start a collection that walks them all
    gc.enable()


def main(arguments: list[str], *, prepared: bool = False) -> NoReturn:
    """Run as `server DESCRIPTOR SCRATCH_FOLDER`, or as `worker DESCRIPTOR` where forking is unsafe.

    `prepared` says that this process has already called `prepare`.
    """
    debug_log.start_in_worker()
    if arguments[0] == "worker":
        _work(int(arguments[1]))
        os._exit(0)
    try:
        channel = Channel(int(arguments[1]))
        if not prepared:
            prepare(arguments[2])
        channel.send("reply", can_fork())
        serve(channel)
    except BrokenPipeError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        _wait_for_cleanup()
        shutil.rmtree(arguments[2], ignore_errors=True)
        os._exit(0)
