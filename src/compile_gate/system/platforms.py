"""Helpers for the differences between operating systems."""

import os
import signal
import sys
from contextlib import suppress

from compile_gate.errors import GateError


def is_posix() -> bool:
    """Whether this system has the file locks that running workers needs, which Windows lacks."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        return False
    return not sys.platform.startswith("win")


def require_posix(command: str) -> None:
    if not is_posix():
        raise GateError(
            f"`{command}` needs Linux or macOS; on Windows, use WSL. `report`, `refresh --from` and `init` work here."
        )


def max_rss_bytes(ru_maxrss: int) -> int:
    """Convert the peak resident size that `getrusage` gives: macOS counts bytes, and Linux KiB."""
    return ru_maxrss if sys.platform == "darwin" else ru_maxrss * 2**10


def signal_worker(pid: int, number: int) -> None:
    """Send a signal to a worker and the other processes of its group, such as its compilers."""
    with suppress(OSError):  # the worker may not have its own group yet
        os.killpg(pid, number)
    with suppress(OSError):
        os.kill(pid, number)


def kill_worker(pid: int) -> None:
    """Kill a worker with SIGKILL.

    On Linux, the worker's server adopts the processes that the worker started, and kills them one by one. Elsewhere,
    the worker's whole process group is killed.
    """
    if sys.platform != "linux":
        signal_worker(pid, signal.SIGKILL)
        return
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
    signal_worker(pid, signal.SIGCONT)  # if the group is paused, its processes could not free their shared memory
