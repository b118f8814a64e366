"""Imports plugins, and finds the builders and checks in them."""

import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from compile_gate.schema.inputs import is_installed
from compile_gate.schema.plugins import PluginCatalogue
from compile_gate.schema.protocol import ListPlugins
from compile_gate.text.wording import quote
from compile_gate.torch_compat import frames
from compile_gate.worker import imports

Registry = Literal["BUILDERS", "CHECKS"]
_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")


def _import(module: str, pythonpath: Sequence[str]) -> ModuleType:
    """Import a plugin. A script's process may lack the project's folders on its path, so they are added for this."""
    folders = [str(frames.root() / entry) for entry in pythonpath]
    added = [folder for folder in folders if folder not in sys.path]
    sys.path[:0] = added
    try:
        return importlib.import_module(module)
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def function_of(module: str, registry: Registry, name: str, pythonpath: Sequence[str] = ()) -> Callable[..., Any]:
    """Return one builder or check of a plugin."""
    function: Callable[..., Any] = getattr(_import(module, pythonpath), registry)[name]
    return function


def _names_in(plugin: ModuleType, registry: Registry) -> list[str]:
    """Return the names of a plugin's builders or checks. Raise `TypeError` if they are declared wrongly."""
    functions = getattr(plugin, registry, {})
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise TypeError(f"{registry} is a dict from names to functions")
    for name in functions:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise TypeError(f"a name in {registry} is up to 40 lower-case letters, digits and '_', not {name!r}")
    return list(functions)


def _digest(files: Iterable[str]) -> str:
    """Return a hash that changes with any of the files. An installed one counts by its time, which is quicker."""
    digest = hashlib.sha256()
    for path in sorted(map(Path, files)):
        if path.is_file():
            digest.update(str(path.stat().st_mtime_ns).encode() if is_installed(path) else path.read_bytes())
    return digest.hexdigest()


def catalogue(request: ListPlugins) -> PluginCatalogue:
    """Import the plugins, and return what they provide. One that fails provides nothing, and the others are kept."""
    imports.enter_project(request.tree)
    files_before = set(frames.loaded_files())
    builders: dict[str, str] = {}
    checks: dict[str, str] = {}
    problems = []
    for module in dict.fromkeys(request.modules):
        try:
            plugin = _import(module, request.tree.pythonpath)
            new_builders, new_checks = _names_in(plugin, "BUILDERS"), _names_in(plugin, "CHECKS")
            if not new_builders and not new_checks:
                raise TypeError("it has neither BUILDERS nor CHECKS")
            taken = {*request.builders, *builders}.intersection(new_builders)
            taken |= {*request.checks, *checks}.intersection(new_checks)
            if taken:
                raise TypeError(f"the name {min(taken)!r} is taken")
        except BaseException as error:  # a plugin may also call `exit`
            place = frames.of_exception(error).location
            where = f" at {quote(str(place))}" if place else ""
            problems.append(f"The plugin {quote(module)} cannot be loaded: {frames.quoted(error)}{where}.")
        else:
            builders |= dict.fromkeys(new_builders, module)
            checks |= dict.fromkeys(new_checks, module)
    return PluginCatalogue(
        builders=builders,
        checks=checks,
        problems=tuple(problems),
        pythonpath=request.tree.pythonpath,
        digest=_digest(set(frames.loaded_files()) - files_before),
    )
