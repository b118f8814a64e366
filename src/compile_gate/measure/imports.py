"""Making a revision's code importable, and proving that it is the code that was imported."""

import importlib.machinery
import importlib.metadata
import json
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlparse

from compile_gate.measure import distributions, frames
from compile_gate.records.errors import GateError
from compile_gate.records.inputs import is_installed
from compile_gate.records.protocol import Tree
from compile_gate.records.wording import quote

_AT_START = frozenset(sys.modules)
_IMPORT = re.compile(r"\s*(?:import|from) (\w+)")
_NEEDS_TORCH = re.compile(r"torch(?![\w-])(?!.*extra)")


def _moved(path: str, tree: Tree) -> str | None:
    """Where a path in the working tree lies in the other revision's checkout."""
    if not tree.instead_of or not tree.top or is_installed(path):
        return None
    real = Path(path).resolve()
    if Path(path).is_relative_to(tree.top) or not real.is_relative_to(tree.instead_of):
        return None
    if real.is_relative_to(Path(sys.prefix).resolve()) and Path(sys.prefix).resolve().is_relative_to(tree.instead_of):
        return None
    return str(Path(tree.top, real.relative_to(tree.instead_of)))


class _Redirect:
    """Finds in the other revision what an editable install's own finder would find in the working tree."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next((found for finder in others if (found := finder.find_spec(name, path, target))), None)
        if not spec or not spec.origin or not spec.has_location or not (moved := _moved(spec.origin, self._tree)):
            return spec
        folder = Path(moved).parents[1 if spec.submodule_search_locations is not None else 0]
        if there := importlib.machinery.PathFinder.find_spec(name, [str(folder)]):
            return there
        raise ModuleNotFoundError(f"No module named {name!r} in the base revision", name=name)


def _cache_only_installed_code() -> None:
    """The project's tree stays clean, and an edit of the same size within one second cannot run stale."""
    loader: Any = importlib.machinery.SourceFileLoader
    write = loader.set_data

    def set_data(self: object, path: str, *args: Any, **kwargs: Any) -> None:
        if is_installed(path):
            write(self, path, *args, **kwargs)

    loader.set_data = set_data


def enter(tree: Tree, suite: Path) -> str:
    """Set up imports as pytest would for a test file, and return the suite's module name."""
    root = Path(tree.root)
    os.chdir(root)
    frames.set_root(root)
    _cache_only_installed_code()
    folder, parts = suite.parent, [suite.stem]
    while (folder / "__init__.py").exists() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    first = [str(path) for path in (folder, *(root / each for each in tree.pythonpath)) if path.is_dir()]
    sys.path[:] = dict.fromkeys([*first, *(_moved(entry, tree) or entry for entry in sys.path)])
    if tree.instead_of:
        sys.meta_path.insert(0, _Redirect(tree))
        # torch keeps an extension that it builds on import by its name alone, so the revisions would share it.
        os.environ["TORCH_EXTENSIONS_DIR"] = f"{tree.top}-extensions"
    return ".".join(parts)


def _new_files() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name not in _AT_START and not name.startswith("compile_gate"):
            yield name, file


def _installed(tops: Iterable[str]) -> list[importlib.metadata.Distribution]:
    found = []
    for name in sorted({name for top in tops for name in distributions.by_module().get(top, [top])}):
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(importlib.metadata.distribution(name))
    return found


def _new_libraries() -> set[str]:
    return {name for name, file in _new_files() if "." not in name and frames.is_library(file)}


def _named_by_the_user() -> set[str]:
    """The installed modules that the project's own loaded files import, and that were indeed imported."""
    sources = (
        linecache.getlines(file) for _, file in _new_files() if file.endswith(".py") and not frames.is_library(file)
    )
    names = {found[1] for lines in sources for line in lines if "import" in line and (found := _IMPORT.match(line))}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names - sys.stdlib_module_names}
    return {name for name, file in files.items() if file and frames.is_library(file)}


def packages() -> dict[str, str]:
    """The packages that the project imports, and those that came with them and build on torch, with versions.

    The rest (HTTP clients, certificates) change every week and would rewrite every baseline.
    """
    on_torch = (each for each in _installed(_new_libraries()) if any(map(_NEEDS_TORCH.match, each.requires or ())))
    used = {each.name.lower(): each.version for each in (*_installed(_named_by_the_user()), *on_torch)}
    return {name: version for name, version in sorted(used.items()) if name not in ("torch", "triton", "compile-gate")}


def prove_revision(tree: Tree) -> None:
    """Raise if a worker of the base revision runs any code of the working tree's."""
    if not tree.instead_of:
        return
    for name, file in _new_files():
        if Path(file).is_absolute() and _moved(file, tree):
            raise GateError(f"The base revision imported {quote(name)} from the working tree, not from its own.")
    for distribution in _installed(_new_libraries()):
        url = json.loads(distribution.read_text("direct_url.json") or "{}").get("url", "")
        source = Path(unquote(urlparse(url).path))
        if url.startswith("file:") and source.is_dir() and source.is_relative_to(tree.instead_of):
            raise GateError(
                f"Both revisions would run the installed copy of {quote(distribution.name)}. Install it with "
                "`pip install -e`, or add its folder to `pythonpath` in the config."
            )
