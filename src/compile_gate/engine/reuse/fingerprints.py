"""Hashes the current state of what a case has read, and of what every case depends on. Imports no torch."""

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

# Native code reads environment variables with these prefixes, and Python's hooks cannot see those reads.
_NATIVE_VARIABLE_PREFIXES = (
    *("TORCH", "PYTORCH", "TRITON", "ATEN_", "KINETO", "CUDA", "CUBLAS", "CUDNN", "NCCL_", "NVIDIA_"),
    *("OMP_", "GOMP_", "KMP_", "MKL", "DNNL_", "ONEDNN_", "OPENBLAS_", "MALLOC_", "LD_", "PYTHON", "CC", "CXX", "PATH"),
)
_OUTLINES = "compiled/outlines"  # parsing a large project takes seconds, so outlines are cached
_VIRTUAL_FILE_SYSTEMS = ("/proc/", "/sys/", "/dev/")
# A checkout gives every file a new mtime, so files are compared by their contents. Above this size that is too slow.
_MAX_HASHED_BYTES = 64 * 2**20
_QUOTED_NAME = re.compile(rb"""["'](\w+)["']""")


def _gpus() -> list[str]:
    """Return the NVIDIA driver's version and each GPU's UUID, or an empty list if NVML is unavailable."""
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
    """Fingerprints of files, folders and environment variables. Each file is hashed only once in a run.

    `ignored` are the gate's own folders, and `began_ns` is when the run began.
    """

    def __init__(self, ignored: Sequence[Path], began_ns: int, cache: Cache) -> None:
        self._cache = cache
        self._outlines: dict[str, Outline | None] = {}
        own_folders = [f"{folder}{os.sep}" for folder in ignored]
        self._ignored = (*_VIRTUAL_FILE_SYSTEMS, *own_folders)
        self._began_ns = began_ns
        self._files: dict[str, tuple[str, frozenset[str]]] = {}
        self._picked: dict[str, set[str]] = {}

    def _read_fingerprint(self, path: str) -> tuple[str, frozenset[str]]:
        """Return a file's fingerprint and, for the user's Python source, the environment variables that it quotes.

        Installed and very large files are identified by their size and mtime, and others by a hash of their contents.
        """
        try:
            status = os.stat(path)  # noqa: PTH116
            if not stat.S_ISREG(status.st_mode):
                return "no file", frozenset()
            if is_installed(path) or status.st_size > _MAX_HASHED_BYTES:
                return f"{status.st_size} bytes, of {status.st_mtime_ns}", frozenset()
            data = Path(path).read_bytes()
        except (OSError, ValueError):
            return "absent", frozenset()
        is_own_source = path.endswith(".py") and not path.startswith(os.path.dirname(os.__file__))  # noqa: PTH120
        names = set()
        if is_own_source:
            names = {name.decode() for name in _QUOTED_NAME.findall(data)}
        return hashlib.sha256(data).hexdigest(), frozenset(names & os.environ.keys())

    def of_file(self, path: str) -> str:
        if path not in self._files:
            self._files[path] = self._read_fingerprint(path)
        return self._files[path][0]

    def _parse(self, path: str) -> Outline | None:
        """Return a source file's outline, from the cache if possible, or None if it cannot be read or parsed."""
        key = (self.of_file(path), self.of_the_machine)
        kind = adapter(Outline | None)
        with suppress(ValueError):  # it is not in the cache
            cached: Outline | None = kind.validate_json(self._cache.read(_OUTLINES, *key))
            return cached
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
        """Return the inputs in the form in which they are stored, without the gate's own folders.

        Source files that the case uses move to `files`, where any edit counts. Those that were only imported stay in
        `sources`, where only the code that runs on import counts.
        """

        def kept(paths: Iterable[str]) -> tuple[str, ...]:
            return tuple(sorted(path for path in paths if not f"{path}{os.sep}".startswith(self._ignored)))

        # If no function was recorded as running, as for a suite's list of cases, every source counts as used.
        outlines = {}
        if inputs.ran:
            for path in inputs.sources:
                outline = self._outline(path)
                if outline:
                    outlines[path] = outline
        only_imported = unused(outlines, inputs.ran) - set(inputs.files)
        scanned = set(inputs.scanned)
        if scanned or may_scan_environment(outlines, inputs.ran):
            scanned.update(inputs.sources)  # any source may read a variable from a copy of the environment
        return dataclasses.replace(
            inputs,
            files=kept({*inputs.files, *inputs.sources} - only_imported),
            scanned=tuple(sorted(scanned)),
            sources=kept(only_imported),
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
        """Return one hash of the current state of all the inputs.

        An environment variable counts even if a source file only quotes its name, because reads in code that Dynamo
        traces are not recorded.
        """
        files = {path: self.of_file(path) for path in inputs.files}
        variables = set(inputs.variables)
        for path in files:
            _, quoted_variables = self._files[path]
            variables |= quoted_variables
        if inputs.scanned:
            variables.update(environment.lasting_names(), *map(self._picked_by, inputs.scanned))
        code_on_import = {}
        for path in inputs.sources:
            outline = self._outline(path)
            code_on_import[path] = outline.on_import if outline else None
        return digest(
            files,
            code_on_import,
            {folder: _entries(folder) for folder in inputs.folders},
            {folder: self._modules_in(folder) for folder in inputs.module_folders},
            {name: os.environ.get(name) for name in sorted(variables)},
        )

    def changed_during_the_run(self, inputs: Inputs) -> bool:
        """Whether an input was modified after the run began, so that the result may reflect its earlier contents."""
        for path in (*inputs.files, *inputs.sources, *inputs.folders):
            with suppress(OSError, ValueError):
                status = os.stat(path)  # noqa: PTH116
                if status.st_mtime_ns > self._began_ns and (stat.S_ISREG(status.st_mode) or path in inputs.folders):
                    return True
        return False

    @functools.cached_property
    def of_the_machine(self) -> str:
        """Return a hash of what every case depends on.

        That is the hardware, the compilers, Python, every installed package, the gate's own code, and the environment
        variables that native code reads.
        """
        cpu = ""
        with suppress(OSError):
            model_name = re.search(r"model name.*", Path("/proc/cpuinfo").read_text())
            if model_name:
                cpu = model_name[0]
        compiler_names = (os.environ.get("CXX", "g++"), os.environ.get("CC", "gcc"))
        compilers = filter(None, map(shutil.which, compiler_names))
        installed = []
        for folder in sys.path:
            if is_installed(folder):
                installed += _entries(folder)
        return digest(
            (platform.machine(), cpu, cores(), _gpus(), sys.executable, sys.version),
            [self.of_file(path) for path in compilers],
            sorted(name for name in installed if name != "__pycache__"),
            [self.of_file(str(path)) for path in sorted(Path(__file__).parents[2].rglob("*.py"))],
            sorted(item for item in os.environ.items() if item[0].startswith(_NATIVE_VARIABLE_PREFIXES)),
        )
