"""Making a revision's code importable, and proving that it is the code that was imported."""

import functools
import importlib.machinery
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlparse

from compile_gate.measure import frames
from compile_gate.records.base import GateError, quote
from compile_gate.records.protocol import Tree

_AT_START = frozenset(sys.modules)


def _moved(path: str, tree: Tree) -> str | None:
    """Where a path in the working tree lies in the other revision's checkout."""
    if not tree.instead_of or not tree.top or {"site-packages", "dist-packages"} & set(Path(path).parts):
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


def enter(tree: Tree, suite: Path) -> str:
    """Set up imports as pytest would for a test file, and return the suite's module name."""
    root = Path(tree.root)
    os.chdir(root)
    frames.set_root(root)
    folder, parts = suite.parent, [suite.stem]
    while (folder / "__init__.py").exists() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    first = [str(path) for path in (folder, *(root / each for each in tree.pythonpath)) if path.is_dir()]
    sys.path[:] = dict.fromkeys([*first, *(_moved(entry, tree) or entry for entry in sys.path)])
    if tree.instead_of:
        sys.meta_path.insert(0, _Redirect(tree))
    return ".".join(parts)


def _new_files() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name not in _AT_START and not name.startswith("compile_gate"):
            yield name, file


@functools.cache
def distributions() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


def _installed_in_use() -> list[importlib.metadata.Distribution]:
    tops = {name for name, file in _new_files() if "." not in name and frames.is_library(file)}
    names = {name for top in tops for name in distributions().get(top, ())}
    return [importlib.metadata.distribution(name) for name in sorted(names)]


def packages() -> dict[str, str]:
    """The installed packages that have been imported since torch was, with their versions."""
    return {each.name.lower(): each.version for each in _installed_in_use() if each.name not in ("torch", "triton")}


def prove_revision(tree: Tree) -> None:
    """Raise if a worker of the base revision runs any code of the working tree's."""
    if not tree.instead_of:
        return
    for name, file in _new_files():
        if Path(file).is_absolute() and _moved(file, tree):
            raise GateError(f"The base revision imported {quote(name)} from the working tree, not from its own.")
    for distribution in _installed_in_use():
        url = json.loads(distribution.read_text("direct_url.json") or "{}").get("url", "")
        source = Path(unquote(urlparse(url).path))
        if url.startswith("file:") and source.is_dir() and source.is_relative_to(tree.instead_of):
            raise GateError(
                f"Both revisions would run the installed copy of {quote(distribution.name)}. Install it with "
                "`pip install -e`, or add its folder to `pythonpath` in the config."
            )
