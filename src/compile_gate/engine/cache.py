"""The private folder that keeps compile caches, self-test results and other small entries between runs."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from compile_gate.errors import GateError
from compile_gate.schema.files import write_whole
from compile_gate.system import locks


def digest(*parts: object) -> str:
    """Return a short hash of the `repr` of the arguments."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Cache:
    """The cache folder, with its small text entries. Each is stored in the subfolder `kind`, under its key's hash."""

    folder: Path

    @property
    def compiled(self) -> Path:
        """Return the folder of the compile caches, whose size the config's `cache_size` limits."""
        return self.folder / "compiled"

    def has(self, kind: str, *key: object) -> bool:
        return (self.folder / kind / digest(*key)).exists()

    def read(self, kind: str, *key: object) -> str:
        """Return an entry's text, or an empty string if it is missing or unreadable."""
        with suppress(OSError, ValueError):
            return (self.folder / kind / digest(*key)).read_text(encoding="utf-8")
        return ""

    def write(self, text: str, kind: str, *key: object) -> None:
        """Store an entry. A failed write is ignored, because entries only save time."""
        with suppress(GateError):
            write_whole(self.folder / kind / digest(*key), text)

    def mark(self, kind: str, *key: object) -> None:
        """Store an empty entry, as a flag for `has`."""
        self.write("", kind, *key)


def _size_bytes(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total


def _refuse_to_wait() -> None:
    raise BlockingIOError


@contextmanager
def open_cache(limit_bytes: float, otherwise: Path) -> Iterator[Cache]:
    """Yield the user's cache, and clear its compile caches afterwards if they exceed `limit_bytes`.

    The caches hold code that is loaded and run, so only their owner may write there. If the usual folder belongs to
    someone else or cannot be opened, the folder `otherwise` is used.
    """
    with ExitStack() as stack:
        try:
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            folder = Path(os.environ.get("COMPILE_GATE_CACHE") or home / "compile-gate").absolute()
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if folder.stat().st_uid != os.getuid():
                raise PermissionError
            folder.chmod(0o700)
            stack.enter_context(locks.held(str(folder / "in-use"), exclusive=False))
        except (OSError, RuntimeError):
            folder = otherwise
        cache = Cache(folder)
        yield cache
    # Entries refer to each other, so an oversized cache is deleted entirely, and only when no other run is using it.
    if _size_bytes(cache.compiled) > limit_bytes:
        with suppress(OSError), locks.held(str(folder / "in-use"), exclusive=True, while_waiting=_refuse_to_wait):
            shutil.rmtree(cache.compiled, ignore_errors=True)


def share_tuning(source: Path, target: Path) -> None:
    """Copy Inductor's autotuning results, and nothing else, from one of its cache folders to another."""
    for path in (*source.glob("*/*.best_config"), *source.glob("cache/*")):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
