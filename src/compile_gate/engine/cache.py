"""The private folder that keeps compile caches, self-test stamps and notes between runs."""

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
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Cache:
    folder: Path

    @property
    def compiled(self) -> Path:
        return self.folder / "compiled"

    def has(self, kind: str, *key: object) -> bool:
        return (self.folder / kind / digest(*key)).exists()

    def read(self, kind: str, *key: object) -> str:
        """A note, or nothing if there is none."""
        with suppress(OSError, ValueError):
            return (self.folder / kind / digest(*key)).read_text(encoding="utf-8")
        return ""

    def write(self, text: str, kind: str, *key: object) -> None:
        """Only speed depends on a note, so one that cannot be written is left out."""
        with suppress(GateError):
            write_whole(self.folder / kind / digest(*key), text)

    def mark(self, kind: str, *key: object) -> None:
        self.write("", kind, *key)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total


def _in_use() -> None:
    raise BlockingIOError


@contextmanager
def open_cache(limit_bytes: float, otherwise: Path) -> Iterator[Cache]:
    """The caches hold code that is loaded and run, so only their owner may write there."""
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
        yield (cache := Cache(folder))
    # Entries refer to each other, so a cache past its limit goes whole, and only when no other run uses it.
    if _size(cache.compiled) > limit_bytes:
        with suppress(OSError), locks.held(str(folder / "in-use"), exclusive=True, while_waiting=_in_use):
            shutil.rmtree(cache.compiled, ignore_errors=True)


def share_tuning(source: Path, target: Path) -> None:
    """Copy the choices that Inductor made by timing kernels from one of its caches to another, and nothing else."""
    for path in (*source.glob("*/*.best_config"), *source.glob("cache/*")):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
