"""Finding the project's root, its config and its suite files."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from compile_gate.records.config import Config
from compile_gate.records.errors import UsageError
from compile_gate.records.files import MAX_SMALL_BYTES, decode, read_bytes, validate
from compile_gate.records.wording import suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG_FILES = ("compile-gate.toml", "pyproject.toml")
_NOT_SEARCHED = {"node_modules", "site-packages", "__pycache__", "build", "dist"}


@dataclass(frozen=True)
class Project:
    root: Path
    config: Config
    config_file: Path | None = None


def _remedy(text: str, error: str) -> str:
    number = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if re.search("[\u00a0\u2018\u2019\u201c\u201d]", line):
        return "The line has a no-break space or curly quotes. Type it again."
    if re.search(r"=\s*[\d.]+\s*[%a-zA-Zµ]", line):
        return 'Quantities need quotes, as in tolerance = "5%".'
    return "Correct it there."


def parse_config(data: bytes, name: str) -> Config | None:
    """The config in a file's contents, or None if it is a pyproject.toml without one."""
    shared = name.endswith("pyproject.toml")
    if shared and b"gate" not in data.replace(b"\0", b""):
        return None
    text = decode(data, name, "")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{name}: is not TOML: {error}. {_remedy(text, str(error))}") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{name}: is nested too deeply, or holds an endless number. Simplify it.") from None
    tools = table.get("tool")
    for key in tools if isinstance(tools, dict) else ():
        if key != "compile-gate" and key.lower().replace("_", "").replace("-", "") == "compilegate":
            raise UsageError(f"{name}: tool.{key}: unknown table.{suggest(key, ['compile-gate'])}")
    if not shared:
        if tools is not None:
            raise UsageError(f"{name}: tool: here the keys stand at the top level. Write [rules], without a prefix.")
        return validate(Config, table, name)
    if isinstance(tools, dict) and "compile-gate" in tools:
        return validate(Config, tools["compile-gate"], f"{name}: [tool.compile-gate]")
    return None


def find_project(start: Path) -> Project:
    """The nearest folder with a config, else `start`."""
    start = start.resolve()
    for folder in (start, *start.parents):
        found = [
            Project(folder, config, path)
            for path in (folder / name for name in CONFIG_FILES)
            if path.is_file() and (config := parse_config(read_bytes(path, MAX_SMALL_BYTES), str(path))) is not None
        ]
        if len(found) > 1:
            raise UsageError(f"{folder}: both {' and '.join(CONFIG_FILES)} configure the gate. Keep one of them.")
        if found:
            return found[0]
    return Project(start, Config())


def _walk(top: Path) -> list[Path]:
    found = []
    for folder, folders, files in os.walk(top):
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and name not in _NOT_SEARCHED
            and not any(Path(folder, name, sign).exists() for sign in ("pyvenv.cfg", "conda-meta", CONFIG_FILES[0]))
        ]
        found += [Path(folder, name) for name in files if name.startswith("gate_") and name.endswith(".py")]
    return found


def find_suites(project: Project, paths: Sequence[Path]) -> list[str]:
    """Suite files, relative to the root: under the given paths, else under the config's."""
    found: set[Path] = set()
    for path in paths or [project.root / each for each in project.config.paths]:
        if path.is_dir():
            found.update(_walk(path.resolve()))
        elif not path.exists():
            raise UsageError(f"{path}: no such file or folder.")
        elif path.name.startswith("gate_") and path.suffix == ".py":
            found.add(path.parent.resolve() / path.name)
        else:
            raise UsageError(f"{path}: a suite is a file named gate_*.py. Rename it.")
    return sorted(os.path.relpath(path, project.root) for path in found)
