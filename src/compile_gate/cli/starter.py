"""`compile-gate init`: the files that a project starts from."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from compile_gate.cli.compile_sites import CompileCall, Script, Sites, look_through
from compile_gate.records.errors import GateError
from compile_gate.records.project import find_project, find_suites
from compile_gate.report import terminal


def _scaffold(name: str) -> str:
    return (resources.files("compile_gate.cli") / "scaffold" / name).read_text(encoding="utf-8")


def _commands(scripts: Sequence[Script]) -> str:
    taken: Counter[str] = Counter()
    text = ""
    for script in scripts:
        taken[name := re.sub(r"[^\w.+-]", "_", Path(script.file).stem)] += 1
        name += f"-{taken[name]}" if taken[name] > 1 else ""
        text += _scaffold("command.toml").format(name=_literal(name), run=_literal(script.run))
    return text


def _literal(value: object) -> str:
    """In TOML and in Python alike."""
    return json.dumps(value, ensure_ascii=False)


def _suite(calls: Sequence[CompileCall]) -> str:
    cases = (
        _scaffold("case.py.txt").format(
            settings=", ".join(f"{name}={value!r}" for name, value in call.settings.items()),
            name=re.sub(r"\W|^(?=\d)", "_", f"{Path(call.file).stem}_{call.line}", flags=re.ASCII),
            reason=_literal(f"it does not build what {call.file}:{call.line} compiles yet"),
            code=call.code,
        )
        for call in calls
    )
    return _scaffold("suite.py.txt") + "".join(cases)


def _create(path: Path, text: str) -> str:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
    except FileExistsError:
        return f"kept     {path}"
    except OSError as error:
        raise GateError(f"{path}: cannot be written: {error.strerror}.") from None
    return f"created  {path}"


def write(folder: Path) -> None:
    project = find_project(folder)
    root = project.root
    top = next((each for each in (root, *root.parents) if (each / ".git").exists()), root)
    suites = find_suites(project, [root])
    found = Sites([], []) if suites or project.config.commands else look_through(root)
    commands, lines = _commands(found.scripts), [f"kept     {root / suite}" for suite in suites[:1]]
    if found.calls:
        lines.append(_create(root / "gate_model.py", _suite(found.calls)))
    elif not (suites or commands or project.config.commands):
        lines.append(_create(root / "gate_model.py", _scaffold("gate_model.py.txt")))
    if project.config_file:
        lines.append(f"kept     {project.config_file}")
    else:
        lines.append(_create(root / "compile-gate.toml", _scaffold("compile-gate.toml") + commands))
    lines.append(_create(top / ".github/workflows/compile-gate.yml", _scaffold("workflow.yml")))
    if top != root:
        lines.append(f"In the workflow, give the action `working-directory: {root.relative_to(top)}`.")
    if commands and project.config_file:
        prefix = "tool.compile-gate." if project.config_file.name == "pyproject.toml" else ""
        lines += ["Add this to the config:", *commands.replace("[[commands]]", f"[[{prefix}commands]]").splitlines()]
    first = "give each command the arguments for a short run" if commands else "put your model in the suite"
    terminal.write([*lines, f"Next: {first}, run `compile-gate refresh`, and commit the baselines."])
