"""A readers-writer lock between threads and processes, which is released when its holder dies."""

import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A lock is polled ever more rarely, so that waiting takes no time from the work that holds it.
_FIRST_POLL_S = 0.002
_LAST_POLL_S = 0.05


def _open(path: str) -> int:
    """Open or create a lock's file, and return the descriptor."""
    try:
        # Try without O_CREAT first: Linux refuses that flag on another user's file in a sticky folder.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    with suppress(OSError):  # whatever the umask, every user must be able to open it. Only its owner may change that.
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode) and not mode & stat.S_IROTH:
            os.fchmod(descriptor, 0o644)
    return descriptor


def _acquire(path: str, operation: int, while_waiting: Callable[[], None], poll_s: float = _FIRST_POLL_S) -> int:
    """Poll until `flock` succeeds on the file, and return the descriptor."""
    descriptor = _open(path)
    try:
        while True:
            try:
                fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                while_waiting()
                time.sleep(poll_s)
                poll_s = min(1.1 * poll_s, _LAST_POLL_S)
            else:
                return descriptor
    except BaseException:
        os.close(descriptor)
        raise


def release(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing alone would leave the lock held by a forked child
    os.close(descriptor)


def acquire(path: str, *, exclusive: bool, while_waiting: Callable[[], None] = lambda: None) -> int:
    """Take the lock, and return the descriptor to pass to `release`.

    Every caller first takes a second lock, the turnstile. A waiting writer keeps holding the turnstile, so that new
    readers cannot starve it. All poll the turnstile equally often, or whoever has just had the lock would win it again.
    """
    operation = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    turnstile = _acquire(f"{path}.turnstile", operation, while_waiting, _LAST_POLL_S)
    try:
        return _acquire(path, operation, while_waiting)
    finally:
        release(turnstile)


def is_wanted(path: str) -> bool:
    """Whether a writer is waiting for the lock."""
    turnstile = _open(f"{path}.turnstile")
    try:
        fcntl.flock(turnstile, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        release(turnstile)
    return False


@contextmanager
def held(path: str, *, exclusive: bool, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock for the duration of a `with` block."""
    descriptor = acquire(path, exclusive=exclusive, while_waiting=while_waiting)
    try:
        yield
    finally:
        release(descriptor)


@contextmanager
def folder_held(folder: Path) -> Iterator[None]:
    """Lock a folder exclusively, without leaving a file in it."""
    descriptor = _acquire(str(folder.resolve()), fcntl.LOCK_EX, lambda: None)
    try:
        yield
    finally:
        release(descriptor)


def holders(path: str) -> list[int]:
    """Return the pids that hold a lock, or an empty list if the system does not report them."""
    with suppress(OSError):
        inode = f":{Path(path).stat().st_ino}"
        rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
        return [int(row[4]) for row in rows if row[1] == "FLOCK" and row[5].endswith(inode)]
    return []
