"""The present state of what a case has read, and of all that every case depends on. This imports no torch."""

import dataclasses
import functools
import hashlib
import importlib.machinery
import os
import platform
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from compile_gate.engine.cache import Cache, digest
from compile_gate.engine.reuse import environment
from compile_gate.engine.reuse.outlines import Outline, may_scan_environment, outline_of, unused
from compile_gate.engine.workers.device import cores
from compile_gate.schema.files import adapter
from compile_gate.schema.inputs import Inputs, is_installed

# Native code reads these, where no hook sees it.
_NATIVE_VARIABLES = (
    *("TORCH", "PYTORCH", "TRITON", "ATEN_", "KINETO", "CUDA", "CUBLAS", "CUDNN", "NCCL_", "NVIDIA_"),
    *("OMP_", "GOMP_", "KMP_", "MKL", "DNNL_", "ONEDNN_", "OPENBLAS_", "MALLOC_", "LD_", "PYTHON", "CC", "CXX", "PATH"),
)
_OUTLINES = "compiled/outlines"  # parsing a large project takes seconds, so they are kept
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
# A checkout gives every file a new time, so files are told by their contents, unless that would take long.
_HASHED_BYTES = 64 * 2**20
_QUOTED_NAME = re.compile(rb"""["'](\w+)["']""")


def _gpus() -> list[str]:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlSystemGetDriverVersion(), *map(pynvml.nvmlDeviceGetUUID, handles)]
    return []


def _entries(folder: str) -> list[str]:
    with suppress(OSError):
        return sorted(entry.name for entry in Path(folder).iterdir())
    return []


class Fingerprints:
    """Each path is looked at once. `ignored` are the gate's own folders, and `began_ns` is when the run began."""

    def __init__(self, ignored: Sequence[Path], began_ns: int, cache: Cache) -> None:
        self._cache = cache
        self._outlines: dict[str, Outline | None] = {}
        self._ignored, self._began_ns = (*_NOT_FILES, *(f"{folder}{os.sep}" for folder in ignored)), began_ns
        self._files: dict[str, tuple[str, frozenset[str]]] = {}
        self._picked: dict[str, set[str]] = {}

    def _look_at(self, path: str) -> tuple[str, frozenset[str]]:
        """Its state, and the names of the variables that it mentions if it is a source of the user's."""
        try:
            facts = os.stat(path)  # noqa: PTH116
            if not stat.S_ISREG(facts.st_mode):
                return "no file", frozenset()
            if is_installed(path) or facts.st_size > _HASHED_BYTES:
                return f"{facts.st_size} bytes, of {facts.st_mtime_ns}", frozenset()
            data = Path(path).read_bytes()
        except (OSError, ValueError):
            return "absent", frozenset()
        is_own_source = path.endswith(".py") and not path.startswith(os.path.dirname(os.__file__))  # noqa: PTH120
        names = {name.decode() for name in _QUOTED_NAME.findall(data)} if is_own_source else set()
        return hashlib.sha256(data).hexdigest(), frozenset(names & os.environ.keys())

    def of_file(self, path: str) -> str:
        if path not in self._files:
            self._files[path] = self._look_at(path)
        return self._files[path][0]

    def _parse(self, path: str) -> Outline | None:
        key, kind = (self.of_file(path), self.of_the_machine), adapter(Outline | None)
        with suppress(ValueError):  # there is no note
            noted: Outline | None = kind.validate_json(self._cache.read(_OUTLINES, *key))
            return noted
        try:
            outline = outline_of(Path(path).read_bytes())
        except OSError:
            return None
        self._cache.write(kind.dump_json(outline).decode(), _OUTLINES, *key)
        return outline

    def _outline(self, path: str) -> Outline | None:
        if path not in self._outlines:
            self._outlines[path] = self._parse(path)
        return self._outlines[path]

    def narrowed(self, inputs: Inputs) -> Inputs:
        """Without the gate's own folders, and with only those files among `sources` that were merely imported."""

        def kept(paths: Iterable[str]) -> tuple[str, ...]:
            return tuple(sorted(path for path in paths if not f"{path}{os.sep}".startswith(self._ignored)))

        # Without a function that ran, as for a suite's list of cases, nothing shows what is used.
        outlines = {path: outline for path in inputs.sources if inputs.ran and (outline := self._outline(path))}
        idle = unused(outlines, inputs.ran) - set(inputs.files)
        scanned = set(inputs.scanned)
        if scanned or may_scan_environment(outlines, inputs.ran):
            scanned.update(inputs.sources)  # any of them may pick a variable from a copy
        return dataclasses.replace(
            inputs,
            files=kept({*inputs.files, *inputs.sources} - idle),
            scanned=tuple(sorted(scanned)),
            sources=kept(idle),
            ran=(),
            folders=kept(inputs.folders),
            module_folders=kept(inputs.module_folders),
        )

    def _modules_in(self, folder: str) -> list[str]:
        suffixes = tuple(importlib.machinery.all_suffixes())
        return [
            name for name in _entries(folder) if name.endswith(suffixes) or Path(folder, name, "__init__.py").exists()
        ]

    def _picked_by(self, path: str) -> set[str]:
        if path not in self._picked:
            self._picked[path] = environment.picked_by(Path(path))
        return self._picked[path]

    def of(self, inputs: Inputs) -> str:
        """A variable also counts if a source only names it, since code that Dynamo traces reads it unseen."""
        files = {path: self.of_file(path) for path in inputs.files}
        variables = set(inputs.variables).union(*(self._files[path][1] for path in files))
        if inputs.scanned:
            variables.update(environment.lasting_names(), *map(self._picked_by, inputs.scanned))
        outlines = {path: self._outline(path) for path in inputs.sources}
        return digest(
            files,
            {path: outline and outline.on_import for path, outline in outlines.items()},
            {folder: _entries(folder) for folder in inputs.folders},
            {folder: self._modules_in(folder) for folder in inputs.module_folders},
            {name: os.environ.get(name) for name in sorted(variables)},
        )

    def changed_during_the_run(self, inputs: Inputs) -> bool:
        """If so, the result may be of what a file held before."""
        for path in (*inputs.files, *inputs.sources, *inputs.folders):
            with suppress(OSError, ValueError):
                facts = os.stat(path)  # noqa: PTH116
                if facts.st_mtime_ns > self._began_ns and (stat.S_ISREG(facts.st_mode) or path in inputs.folders):
                    return True
        return False

    @functools.cached_property
    def of_the_machine(self) -> str:
        """The hardware, the compilers, Python, every installed package, the gate's own code, and native settings."""
        cpu = ""
        with suppress(OSError):
            cpu = next(iter(re.findall(r"model name.*", Path("/proc/cpuinfo").read_text())), "")
        compilers = filter(None, map(shutil.which, (os.environ.get("CXX", "g++"), os.environ.get("CC", "gcc"))))
        installed = (name for folder in sys.path if is_installed(folder) for name in _entries(folder))
        return digest(
            (platform.machine(), cpu, cores(), _gpus(), sys.executable, sys.version),
            [self.of_file(path) for path in compilers],
            sorted(name for name in installed if name != "__pycache__"),
            [self.of_file(str(path)) for path in sorted(Path(__file__).parents[2].rglob("*.py"))],
            sorted(item for item in os.environ.items() if item[0].startswith(_NATIVE_VARIABLES)),
        )
