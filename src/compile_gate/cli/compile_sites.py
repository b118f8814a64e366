"""Where a project compiles, read from its source without running it."""

import ast
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from compile_gate.records.project import python_files

MAX_SITES = 5  # of each kind, which is enough to start from
_SETTINGS = ("backend", "mode", "dynamic", "fullgraph", "options")
_DECLARING = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign, ast.If, ast.Try)


@dataclass(frozen=True)
class CompileCall:
    file: str
    line: int
    code: str
    settings: dict[str, object]


@dataclass(frozen=True)
class Script:
    file: str
    run: list[str]


@dataclass(frozen=True)
class Sites:
    """The scripts and tests that lead to a compile, and the compiles that none of them leads to."""

    scripts: list[Script]
    calls: list[CompileCall]


def _compiles(node: ast.AST) -> bool:
    """`torch.compile`, a module's own `compile()`, and the switches of Hugging Face's libraries."""
    if isinstance(node, ast.keyword):
        return node.arg == "torch_compile" and getattr(node.value, "value", True) is not False
    if not isinstance(node, ast.Attribute):
        return False
    owner = getattr(node.value, "id", getattr(node.value, "attr", ""))
    is_of_a_model = owner == "torch" or any(
        word in owner.lower() for word in ("model", "module", "net", "block", "layer")
    )
    return node.attr == "compile_repeated_blocks" or (node.attr == "compile" and is_of_a_model)


def _calls(file: str, tree: ast.Module) -> Iterator[CompileCall]:
    applied = {id(node.func): node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in filter(_compiles, ast.walk(tree)):
        call, settings = applied.get(id(node)), dict[str, object]()
        for keyword in call.keywords if call else ():
            if keyword.arg in _SETTINGS:
                with suppress(ValueError, TypeError):  # it is not a constant
                    settings[keyword.arg] = ast.literal_eval(keyword.value)
        code = " ".join(ast.unparse(call or node).split())[:100]
        yield CompileCall(file, getattr(node, "lineno", 1), code, settings)


def _imported(tree: ast.Module) -> set[str]:
    """Each part of each name that it imports."""
    imports = (node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom)))
    names = (f"{getattr(node, 'module', '')}.{alias.name}" for node in imports for alias in node.names)
    return {part for name in names for part in name.split(".")}


def _how_to_run(file: str, tree: ast.Module) -> list[str] | None:
    if Path(file).name.startswith("test_"):
        return ["python", "-m", "pytest", file]
    has_main = any(isinstance(node, ast.If) and "__main__" in ast.unparse(node.test) for node in tree.body)
    # A string by itself is a docstring, and anything else that does not declare is work.
    works = any(
        not isinstance(n, _DECLARING) and not isinstance(getattr(n, "value", n), ast.Constant) for n in tree.body
    )
    if not has_main and not works:
        return None
    is_distributed = any(
        getattr(node, "attr", getattr(node, "id", "")) == "init_process_group" for node in ast.walk(tree)
    )
    return ["torchrun", "--standalone", "--nproc-per-node", "2", file] if is_distributed else ["python", file]


def _parsed(root: Path) -> Iterator[tuple[str, ast.Module]]:
    for path in sorted(python_files(root), key=lambda path: (len(path.parts), path)):
        with suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield path.relative_to(root).as_posix(), ast.parse(path.read_bytes())


def look_through(root: Path) -> Sites:
    trees = dict(_parsed(root))
    calls = {file: found for file, tree in trees.items() if (found := list(_calls(file, tree)))}
    imports = {file: _imported(tree) for file, tree in trees.items()}
    by_name: dict[str, list[str]] = {}
    for file in trees:
        name = Path(file).parent.name if Path(file).stem == "__init__" else Path(file).stem
        by_name.setdefault(name, []).append(file)

    def reached(file: str) -> set[str]:
        found, waiting = {file}, [file]
        while waiting:
            new = {each for name in imports[waiting.pop()] for each in by_name.get(name, ())} - found
            found, waiting = found | new, [*waiting, *new]
        return found & calls.keys()

    runs = {file: run for file, tree in trees.items() if calls and (run := _how_to_run(file, tree))}
    scripts, covered = list[Script](), set[str]()
    # Scripts come before tests, and each is taken only if it leads to a compile that no earlier one does.
    for file in sorted(runs, key=lambda file: ("pytest" in runs[file], "train" not in file, file not in calls)):
        if len(scripts) < MAX_SITES and not covered.issuperset(sites := reached(file)):
            scripts.append(Script(file, runs[file]))
            covered |= sites
    return Sites(scripts, [call for file in calls if file not in covered for call in calls[file]][:MAX_SITES])
