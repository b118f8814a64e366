"""Redirection of imports from the working tree to another revision's checkout. This module needs no torch."""

import importlib.machinery
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from compile_gate.schema.inputs import is_installed
from compile_gate.schema.trees import Tree


def moved(path: str, tree: Tree) -> str | None:
    """Return where a path in the working tree lies in the other revision's checkout.

    `tree.instead_of` is the root of the working tree, and `tree.top` is that of the other revision's checkout.

    Return None for a path that is not redirected: one outside the working tree or already in the checkout, installed
    code, and Inductor's cache.
    """
    if not tree.instead_of or not tree.top or is_installed(path):
        return None
    real = Path(path).resolve()
    if Path(path).is_relative_to(tree.top) or not real.is_relative_to(tree.instead_of):
        return None
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if generated and real.is_relative_to(Path(generated).resolve()):  # CI often keeps the cache in the checkout
        return None
    # A virtual environment inside the working tree serves both revisions.
    if real.is_relative_to(Path(sys.prefix).resolve()) and Path(sys.prefix).resolve().is_relative_to(tree.instead_of):
        return None
    return str(Path(tree.top, real.relative_to(tree.instead_of)))


class _Redirect:
    """An import finder that redirects modules found in the working tree, such as those of an editable install."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec:
                    break
        if not spec or not spec.origin or not spec.has_location:
            return spec
        target_file = moved(spec.origin, self._tree)
        if not target_file:
            return spec
        is_package = spec.submodule_search_locations is not None
        folder = Path(target_file).parents[1 if is_package else 0]
        redirected = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
        if redirected:
            return redirected
        raise ModuleNotFoundError(f"No module named {name!r} in the base revision", name=name)


def enter(tree: Tree) -> None:
    """Redirect imports to `tree`, if that is another revision's checkout."""
    if tree.instead_of:
        sys.path[:] = dict.fromkeys(moved(entry, tree) or entry for entry in sys.path)
        sys.meta_path.insert(0, _Redirect(tree))
        # torch caches an extension built on import by its name alone, so both revisions would otherwise share it.
        os.environ["TORCH_EXTENSIONS_DIR"] = f"{tree.top}-extensions"
