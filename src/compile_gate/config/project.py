"""Functions that find the project's root, its config and its suite files."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from compile_gate.config.settings import Command, Config
from compile_gate.errors import UsageError
from compile_gate.schema.cases import CaseSpec, CommandSpec
from compile_gate.schema.files import MAX_SMALL_BYTES, decode, read_bytes, validate
from compile_gate.schema.record import Location
from compile_gate.text.masking import remember_arguments
from compile_gate.text.wording import suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG_FILES = ("compile-gate.toml", "pyproject.toml")
_COMMAND_HEADER = re.compile(r"\s*\[\[(.*gate.*\.)?\s*commands\s*\]\]")
_NOT_SEARCHED = {"node_modules", "site-packages", "__pycache__", "build", "dist"}


@dataclass(frozen=True)
class Project:
    """A project's root folder and its config."""

    root: Path
    config: Config
    config_file: Path | None = None

    @property
    def commands_file(self) -> str:
        """The name of the config file, which stands for the commands in a list of suite files."""
        return self.config_file.name if self.config_file else CONFIG_FILES[0]

    def commands(self, file: str) -> tuple[CaseSpec, ...]:
        """Return the cases of `[[commands]]` if `file` is the config, and otherwise none."""
        if file != self.commands_file or not self.config.commands:
            return ()
        has_text = self.config_file and self.config_file.is_file()
        lines = decode(self.config_file.read_bytes(), file, "").split("\n") if self.config_file and has_text else []
        headers = [number for number, line in enumerate(lines, 1) if _COMMAND_HEADER.match(line)]
        return tuple(
            CaseSpec(
                id=f"commands/{command.name}",
                suite_file=file,
                location=Location(file=file, line=line),
                devices=command.devices,
                timeout_s=command.timeout and command.timeout / 1e6,
                command=CommandSpec(
                    run=command.run, values=command.values, calls=command.calls, regions=command.regions
                ),
            )
            for command, line in zip(self.config.commands, itertools.chain(headers, itertools.repeat(1)), strict=False)
        )

    def with_only(self, run: Sequence[str], folder: Path) -> "Project":
        """Return a project rooted in `folder` whose only command is `run`, as given on the command line.

        The config's rules and timeouts still apply.
        """
        script = next((word for word in run if word.endswith(".py")), run[0])
        command = Command(name=re.sub(r"[^\w.+-]", "_", Path(script).stem) or "command", run=tuple(run))
        return Project(folder.resolve(), self.config.model_copy(update={"commands": (command,)}))


def _advice_for_toml_error(text: str, error: str) -> str:
    """Return advice for a TOML syntax error, based on the line that the error names."""
    number = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if re.search("[\u00a0\u2018\u2019\u201c\u201d]", line):
        return "The line has a no-break space or curly quotes. Type it again."
    if re.search(r"=\s*[\d.]+\s*[%a-zA-Zµ]", line):
        return 'Quantities need quotes, as in tolerance = "5%".'
    return "Correct it there."


def _validate_config(table: object, name: str) -> Config:
    """Validate a config, and register the secrets in its commands for masking."""
    config = validate(Config, table, name)
    for words in (config.build_base, *(command.run for command in config.commands)):
        remember_arguments(words)
    return config


def parse_config(data: bytes, name: str) -> Config | None:
    """Return the config in a file's contents, or None if the file is a pyproject.toml without one."""
    is_pyproject = name.endswith("pyproject.toml")
    if is_pyproject and b"gate" not in data.replace(b"\0", b""):
        return None
    text = decode(data, name, "")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{name}: is not TOML: {error}. {_advice_for_toml_error(text, str(error))}") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{name}: is nested too deeply, or holds an endless number. Simplify it.") from None
    tools = table.get("tool")
    for key in tools if isinstance(tools, dict) else ():
        if key != "compile-gate" and key.lower().replace("_", "").replace("-", "") == "compilegate":
            raise UsageError(f"{name}: tool.{key}: unknown table.{suggest(key, ['compile-gate'])}")
    if not is_pyproject:
        if tools is not None:
            raise UsageError(f"{name}: tool: here the keys stand at the top level. Write [rules], without a prefix.")
        return _validate_config(table, name)
    if isinstance(tools, dict) and "compile-gate" in tools:
        return _validate_config(tools["compile-gate"], f"{name}: [tool.compile-gate]")
    return None


def find_project(start: Path) -> Project:
    """Return the project in the nearest folder, from `start` upwards, that has a config. The default is `start`."""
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


def python_files(top: Path) -> list[Path]:
    """Return the Python files under `top`, except in hidden folders, environments, builds and other projects."""
    found = []
    for folder, folders, files in os.walk(top):
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and name not in _NOT_SEARCHED
            and os.access(Path(folder, name), os.X_OK)
            and not any(Path(folder, name, marker).exists() for marker in ("pyvenv.cfg", "conda-meta", CONFIG_FILES[0]))
        ]
        found += [Path(folder, name) for name in files if name.endswith(".py")]
    return found


def find_suites(project: Project, paths: Sequence[Path]) -> list[str]:
    """Return the suite files under `paths`, or else under the config's paths, relative to the root."""
    found: set[Path] = set()
    for path in paths or [project.root / configured for configured in project.config.paths]:
        if path.is_dir():
            found.update(file for file in python_files(path.resolve()) if file.name.startswith("gate_"))
        elif not path.exists():
            raise UsageError(f"{path}: no such file or folder.")
        elif path.name.startswith("gate_") and path.suffix == ".py":
            found.add(path.parent.resolve() / path.name)
        else:
            raise UsageError(f"{path}: a suite is a file named gate_*.py. Rename it.")
    return sorted(os.path.relpath(path, project.root) for path in found)


def find_case_files(project: Project, paths: Sequence[Path]) -> list[str]:
    """Return the suite files, and also the config file if it has commands and `paths` is empty or covers it."""
    config = project.root / project.commands_file
    others = [path for path in paths if path.resolve() != config]
    suites = find_suites(project, others) if others or not paths else []
    is_selected = not paths or any(config.is_relative_to(path.resolve()) for path in paths)
    return [*suites, *([project.commands_file] if project.config.commands and is_selected else [])]
