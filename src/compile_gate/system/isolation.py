"""Write protection for folders on Linux, which applies to a process and its children and needs no root.

The first choice is a private mount namespace with an overlay on each folder: writes succeed, and go to a temporary
folder. Containers often forbid that. The second choice is Landlock, which refuses the writes.

This file is also run as a script, so it imports only the standard library.
"""

import ctypes
import dataclasses
import json
import os
import re
import signal
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

# From Linux's headers. The numbers of these system calls are the same on x86-64, Arm and POWER.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_MOUNT_ATTR_RDONLY = 1
_MOUNT_SETATTR = 442
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_GET_VERSION = 1
_LANDLOCK_RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_FILE_WRITES = 0x4002  # writing and truncating
_ALL_WRITES = 0x7FF2  # those, and creating, removing, linking and renaming
_LANDLOCK_VERSION = 3  # the oldest usable version, from Linux 6.2. Earlier ones let a file be truncated.


@dataclasses.dataclass(frozen=True)
class Isolation:
    """The paths to protect from another revision, and the method. All paths are absolute and hold no symbolic link."""

    protected: Sequence[str]
    writable: Sequence[str]  # the gate's own folders, which may lie in a protected one
    changes: str  # the folder that receives the writes
    python_prefix: str
    use_mounts: bool = False
    required: bool = False  # the revision has links to protected files, so it must not run without protection

    def save(self) -> str:
        """Write these settings to a file for other processes, and return the file's path."""
        file = Path(self.changes, "isolation.json")
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(dataclasses.asdict(self)), encoding="utf-8")
        return str(file)

    @classmethod
    def load(cls, file: str) -> "Isolation":
        return cls(**json.loads(Path(file).read_bytes()))


def _call_libc(function: str, *arguments: int | bytes | None) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"The working tree cannot be protected: {function}: {os.strerror(number)}")
    return result


def _open_path(stack: ExitStack, path: str | Path) -> int:
    """Return an `O_PATH` descriptor of the path, which `stack` closes."""
    descriptor = os.open(path, os.O_PATH)
    stack.callback(os.close, descriptor)
    return descriptor


def _enter_mount_namespace() -> None:
    """Enter a private mount namespace, inside a new user namespace if this process lacks the rights otherwise."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call_libc("unshare", _CLONE_NEWNS)
    except PermissionError:
        _call_libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _call_libc("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)  # no other process sees the mounts that follow


def _mount_points() -> list[Path]:
    points = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        unescaped = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), line.split()[4])
        points.append(Path(os.fsdecode(unescaped)))
    return points


def _bind(source: str, target: str, *, read_only: bool) -> None:
    _call_libc("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC, None)
    if read_only:
        attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
        _call_libc(
            "syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(target), _AT_RECURSIVE, attributes, len(attributes)
        )


def _try_overlay(folder: str, changes: str) -> bool:
    """Mount an overlay on a folder, and return whether the file systems allowed that."""
    upper, work = tempfile.mkdtemp(dir=changes), tempfile.mkdtemp(dir=changes)
    with ExitStack() as stack:
        lower = f"/proc/self/fd/{_open_path(stack, folder)}"  # the folder's own name may hold a comma or a colon
        options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
        try:
            _call_libc("mount", b"overlay", os.fsencode(folder), b"overlay", 0, options.encode())
        except OSError:
            return False
        finally:
            with suppress(FileNotFoundError):
                Path(work, "work").chmod(0o700)  # Linux makes it unreadable, and then it could not be removed
    return True


def _protect_with_mounts(isolation: Isolation) -> bool:
    """Give each protected path an overlay, or else make it read-only. Return whether all folders got an overlay."""
    _enter_mount_namespace()
    with_mounts_inside: set[str] = set()
    for point in _mount_points():
        with_mounts_inside.update(map(str, point.parents))
    all_overlaid = True
    with ExitStack() as stack:
        kept = [isolation.python_prefix, *isolation.writable]
        uncovered = {path: f"/proc/self/fd/{_open_path(stack, path)}" for path in (*kept, isolation.changes)}
        for path in isolation.protected:
            if not Path(path).is_dir():
                _bind(path, path, read_only=True)
            # An overlay would hide the mounts inside its folder.
            elif path in with_mounts_inside or not _try_overlay(path, uncovered[isolation.changes]):
                _bind(path, path, read_only=True)
                all_overlaid = False
        # Bind the real folders back over the overlays. Python's environment needs this, because a library that is
        # already loaded could be loaded a second time through an overlay.
        for path in kept:
            if any(Path(path).is_relative_to(protected) for protected in isolation.protected):
                _bind(uncovered[path], path, read_only=path == isolation.python_prefix)
    return all_overlaid


def _allow_writes(ruleset: int, path: Path) -> None:
    with suppress(OSError), ExitStack() as stack:  # the path is gone by now, or this user cannot access it
        writes = _ALL_WRITES if path.is_dir() else _FILE_WRITES
        rule = struct.pack("=Qi", writes, _open_path(stack, path))
        _call_libc("syscall", _LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)


def _protect_with_landlock(isolation: Isolation) -> None:
    """Make Landlock refuse writes to the protected paths.

    Landlock can only allow whole folders. So this allows the siblings of each protected path and of its ancestors.
    """
    protected = {Path(path) for path in isolation.protected}
    ancestors: set[Path] = set()
    for path in protected:
        ancestors.update(path.parents)
    allowed = [Path(path) for path in (*isolation.writable, isolation.changes)]
    for folder in ancestors:
        with suppress(OSError):
            siblings = set(folder.iterdir()) - ancestors - protected
            allowed += [path for path in siblings if not os.path.islink(path)]  # noqa: PTH114
    if Path(tempfile.gettempdir()).resolve() in ancestors:  # no file can be created there any more
        os.environ["TMPDIR"] = tempfile.tempdir = isolation.changes
    handled = struct.pack("Q", _ALL_WRITES)
    ruleset = _call_libc("syscall", _LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    for path in allowed:
        _allow_writes(ruleset, path)
    _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call_libc("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def enter(file: str) -> None:
    """Apply a saved `Isolation` permanently to this thread, and to all threads and processes that it starts."""
    isolation = Isolation.load(file)
    if isolation.use_mounts:
        with suppress(OSError):  # without root, a process that already has threads gets no namespace
            _protect_with_mounts(isolation)
            return
    if isolation.required:
        _protect_with_landlock(isolation)


def isolated_command(file: str, command: Sequence[str]) -> list[str]:
    """Return a command that runs `command` under a saved `Isolation`."""
    return [sys.executable, "-I", "-S", __file__, file, *command]


def best_method(isolation: Isolation) -> str:
    """Return the best method that works on this machine: "overlay", "read-only", "landlock" or "none".

    Mounts are tried in a child process, since a process that gets a namespace but no rights in it becomes unusable.
    """
    if sys.platform != "linux":
        return "none"
    trial = subprocess.run(isolated_command(isolation.save(), []), capture_output=True, text=True)
    if trial.returncode == 0:
        return trial.stdout.strip()
    with suppress(OSError):
        if _call_libc("syscall", _LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_GET_VERSION) >= _LANDLOCK_VERSION:
            return "landlock"
    return "none"


def _main(file: str, *command: str) -> None:
    """Run the command under the saved `Isolation`. Without a command, try its mounts and print their kind."""
    if not command:
        all_overlaid = _protect_with_mounts(Isolation.load(file))
        print("overlay" if all_overlaid else "read-only")
        return
    try:
        enter(file)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores SIGPIPE, and the command would inherit that
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
