"""`compile-gate init`: the files that a project starts from."""

from importlib import resources
from pathlib import Path

from compile_gate.records.errors import GateError
from compile_gate.records.project import find_project, find_suites
from compile_gate.report import terminal


def _create(path: Path, template: str) -> str:
    text = (resources.files("compile_gate.cli") / "scaffold" / template).read_text(encoding="utf-8")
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
    lines = [
        f"kept     {root / suites[0]}" if suites else _create(root / "gate_model.py", "gate_model.py.txt"),
        f"kept     {project.config_file}"
        if project.config_file
        else _create(root / "compile-gate.toml", "compile-gate.toml"),
        _create(top / ".github/workflows/compile-gate.yml", "workflow.yml"),
    ]
    if top != root:
        lines.append(f"In the workflow, give the action `working-directory: {root.relative_to(top)}`.")
    terminal.write([*lines, "Next: put your model in the suite, run `compile-gate refresh`, and commit the baselines."])
