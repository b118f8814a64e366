"""Import setup for a revision's code, and checks on which code and packages were really imported."""

import importlib.machinery
import importlib.metadata
import json
import linecache
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from compile_gate.errors import GateError
from compile_gate.schema.commands import Modules
from compile_gate.schema.inputs import is_installed
from compile_gate.schema.trees import Tree
from compile_gate.text.wording import quote
from compile_gate.torch_compat import caches, frames
from compile_gate.worker import installed_packages, redirect

_at_start = set(sys.modules)
_scripts: list[str] = []
_builder_packages: set[str] = set()
_IMPORT = re.compile(r"\s*(?:import ([\w., ]+)|from (\w+))")
_NEEDS_TORCH = re.compile(r"torch(?![\w-])(?!.*extra)")


def _cache_only_installed_code() -> None:
    """Make Python write bytecode caches only for installed code.

    This keeps the project's tree clean. It also keeps stale bytecode from running after an edit that leaves a file's
    size, and the second of its modification time, unchanged.
    """
    loader: Any = importlib.machinery.SourceFileLoader
    write = loader.set_data

    def set_data(self: object, path: str, *args: Any, **kwargs: Any) -> None:
        if is_installed(path):
            write(self, path, *args, **kwargs)

    loader.set_data = set_data


def enter_project(tree: Tree) -> None:
    """Prepare this process for importing the project's code."""
    root = Path(tree.root)
    os.chdir(root)
    frames.set_root(root)
    _cache_only_installed_code()
    caches.ignore_precompiled_frames(ExitStack())  # never undone: `@torch.compile` loads them at import time


def enter(tree: Tree, suite: Path) -> str:
    """Set up imports as pytest would for a test file, and return the suite's module name."""
    enter_project(tree)
    root = Path(tree.root)
    folder = suite.parent
    parts = [suite.stem]
    while (folder / "__init__.py").exists() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    candidates = [folder, *(root / entry for entry in tree.pythonpath)]
    first = [str(path) for path in candidates if path.is_dir()]
    redirect.enter(tree)
    sys.path[:] = dict.fromkeys([*first, *sys.path])
    return ".".join(parts)


def count_from(at_start: Collection[str]) -> None:
    """Treat every module that is not in `at_start` as newly imported.

    This is needed in a process that imported the user's code before the gate's.
    """
    _at_start.intersection_update(at_start)


def note_the_script() -> None:
    """Remember the file of `__main__`, which Python forgets before the process ends."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    if file:
        _scripts.append(file)


def note_a_builder(module: str) -> None:
    """Count what a builder's package imports as imported by the project, so that its runtime's version is recorded."""
    _builder_packages.add(module.rpartition(".")[0] or module)


def _files_of_builders() -> Iterator[str]:
    for name, module in list(sys.modules.items()):
        if any(f"{name}.".startswith(f"{package}.") for package in _builder_packages):
            yield getattr(module, "__file__", None) or ""


def _new_files() -> Iterator[tuple[str, str]]:
    """Yield the name and file of each module imported since the start, except the gate's own."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name not in _at_start and not name.startswith("compile_gate"):
            yield name, file


def _installed(tops: Iterable[str]) -> list[importlib.metadata.Distribution]:
    """Return the installed distributions that provide these top-level modules."""
    names: set[str] = set()
    for top in tops:
        names.update(installed_packages.by_module().get(top, [top]))
    found = []
    for name in sorted(names):
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(importlib.metadata.distribution(name))
    return found


def _new_libraries() -> set[str]:
    """Return the top-level library modules imported since the start."""
    return {name for name, file in _new_files() if "." not in name and frames.is_library(file)}


def _imports_in(file: str) -> Iterator[str]:
    """Yield the top-level modules that the import statements of a source file name."""
    for line in linecache.getlines(file):
        if "import" not in line:
            continue
        statement = _IMPORT.match(line)
        if statement:
            yield from re.findall(r"(?:^|,) *(\w+)", statement[1] or statement[2])


def _imported_by_project() -> set[str]:
    """Return the loaded library modules that the project's own loaded files name in an import statement."""
    loaded = [*_scripts, *(file for _, file in _new_files())]
    names: set[str] = set()
    for file in loaded:
        if file.endswith(".py") and not frames.is_library(file):
            names.update(_imports_in(file))
    for file in _files_of_builders():
        names.update(_imports_in(file))
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names - sys.stdlib_module_names}
    return {name for name, file in files.items() if file and frames.is_library(file)}


def modules() -> Modules:
    """Return the library modules that this process imported, and those that the project imports directly."""
    return Modules(imported=tuple(_new_libraries()), named=tuple(_imported_by_project()))


def packages(used: Modules) -> dict[str, str]:
    """Return the versions of the packages that the project imports, and of other loaded ones that require torch.

    The rest (HTTP clients, certificates) are left out: they change every week and would rewrite every baseline.
    torch, Triton and the gate itself are not listed either.
    """
    relevant = _installed(used.named)
    for distribution in _installed(used.imported):
        requirements = distribution.requires or ()
        if any(map(_NEEDS_TORCH.match, requirements)):
            relevant.append(distribution)
    found = {distribution.name.lower(): distribution.version for distribution in relevant}
    return {name: version for name, version in sorted(found.items()) if name not in ("torch", "triton", "compile-gate")}


def prove_revision(tree: Tree) -> None:
    """Raise if a worker of the base revision has imported any code from the working tree."""
    if not tree.instead_of:
        return
    for name, file in _new_files():
        if Path(file).is_absolute() and redirect.moved(file, tree):
            raise GateError(f"The base revision imported {quote(name)} from the working tree, not from its own.")
    for distribution in _installed(_new_libraries()):
        url = json.loads(distribution.read_text("direct_url.json") or "{}").get("url", "")
        source = Path(unquote(urlparse(url).path))
        if url.startswith("file:") and source.is_dir() and source.is_relative_to(tree.instead_of):
            raise GateError(
                f"Both revisions would run the installed copy of {quote(distribution.name)}. Install it with "
                "`pip install -e`, or add its folder to `pythonpath` in the config."
            )
