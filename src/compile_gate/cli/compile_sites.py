"""A search of a project's source for the places where it compiles. None of the project's code is run."""

import ast
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from compile_gate.cli.script_effects import first_effect, needs_arguments, words_in
from compile_gate.config.project import python_files
from compile_gate.text.masking import mask

MAX_SITES = 5  # the most scripts, and the most compile calls, that `init` lists
_MAX_SOURCE_BYTES = 2**20  # a larger file is generated, and parsing takes about a hundred times a file's size
# The only command that `init` enables, and only if the script itself compiles and shows no sign of side effects.
_USUAL_COMMAND = ["python", "train.py"]
# Words in a script's name that suggest that it runs a model, or that it does maintenance.
_WORKLOAD_WORDS = {"train", "training", "pretrain", "finetune", "bench", "benchmark", "test"}
_MAINTENANCE_WORDS = {
    "push",
    "upload",
    "publish",
    "deploy",
    "release",
    "sync",
    "clean",
    "cleanup",
    "delete",
    "remove",
    "purge",
}
_SETTINGS = ("backend", "mode", "dynamic", "fullgraph", "options")
_DECLARATION_NODES = (
    ast.Import,
    ast.ImportFrom,
    ast.FunctionDef,
    ast.ClassDef,
    ast.Assign,
    ast.AnnAssign,
    ast.If,
    ast.Try,
)


@dataclass(frozen=True)
class CompileCall:
    """A place in the source that compiles, with those of its settings that are constants."""

    file: str
    line: int
    code: str
    settings: dict[str, object]


@dataclass(frozen=True)
class Script:
    """A script that leads to a compile, and what `init` does with it.

    A suggested script is written to the config as a comment. `reason` says why a script is not enabled.
    """

    file: str
    run: list[str]
    status: Literal["enabled", "suggested", "left out"]
    reason: str = ""


@dataclass(frozen=True)
class Sites:
    """The scripts and tests that lead to a compile, and the compiles that no enabled or suggested one leads to."""

    scripts: list[Script]
    calls: list[CompileCall]
    unread: dict[str, str]  # the reason for each file


@dataclass(frozen=True)
class _SourceFile:
    """The facts found in one Python file, or the `problem` that kept it from being read."""

    calls: list[CompileCall] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)
    run: list[str] | None = None
    effect: str = ""
    needs_arguments: bool = False
    problem: str = ""


def _compiles(node: ast.AST) -> bool:
    """Whether the node is `torch.compile`, `.compile` on a name that suggests a model, or a Hugging Face option."""
    if isinstance(node, ast.keyword):
        return node.arg == "torch_compile" and getattr(node.value, "value", True) is not False
    if not isinstance(node, ast.Attribute):
        return False
    owner = getattr(node.value, "id", getattr(node.value, "attr", ""))
    if node.attr == "compile_repeated_blocks":
        return True
    is_named_like_a_model = any(word in owner.lower() for word in ("model", "module", "net", "block", "layer"))
    return node.attr == "compile" and (owner == "torch" or is_named_like_a_model)


def _constant_settings(call: ast.Call) -> dict[str, object]:
    """Return those settings of a compile call whose values are constants."""
    settings: dict[str, object] = {}
    for keyword in call.keywords:
        if keyword.arg in _SETTINGS:
            with suppress(ValueError, TypeError):  # not a constant, or one such as 1e999 whose repr is no literal
                value = ast.literal_eval(keyword.value)
                settings[keyword.arg] = ast.literal_eval(repr(value))
    return settings


def _compile_calls(file: str, tree: ast.Module) -> Iterator[CompileCall]:
    calls_by_function = {id(node.func): node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in filter(_compiles, ast.walk(tree)):
        call = calls_by_function.get(id(node))
        if call:
            settings = _constant_settings(call)
            source = ast.unparse(call)
        else:
            settings = {}
            source = ast.unparse(node)
        code = " ".join(mask(source).split())[:100]
        yield CompileCall(file, getattr(node, "lineno", 1), code, settings)


def _imported(tree: ast.Module) -> set[str]:
    """Return each part of each dotted name that the file imports."""
    parts: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                dotted_name = f"{getattr(node, 'module', '')}.{alias.name}"
                parts.update(dotted_name.split("."))
    return parts


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)


def _needs_a_launcher(node: ast.AST) -> bool:
    """Whether the code starts a process group outside any condition. A script with a condition also runs alone."""
    if isinstance(node, ast.If) and not _is_main_guard(node):
        return False
    if getattr(node, "attr", getattr(node, "id", "")) == "init_process_group":
        return True
    return any(map(_needs_a_launcher, ast.iter_child_nodes(node)))


def _does_work(statement: ast.stmt) -> bool:
    """Whether a top-level statement is none of `_DECLARATION_NODES`, which include assignments, and no docstring."""
    if isinstance(statement, _DECLARATION_NODES):
        return False
    return not isinstance(getattr(statement, "value", statement), ast.Constant)


def _how_to_run(file: str, tree: ast.Module) -> list[str] | None:
    """Return the command that probably runs the file, or None if the file only declares things."""
    if file.startswith("-"):  # Python would take it for a flag
        file = f"./{file}"
    if Path(file).name.startswith("test_"):
        return ["python", "-m", "pytest", file]
    has_main = any(map(_is_main_guard, tree.body))
    does_work = any(map(_does_work, tree.body))
    if not has_main and not does_work:
        return None
    if _needs_a_launcher(tree):
        return ["torchrun", "--standalone", "--nproc-per-node", "2", file]
    return ["python", file]


def _parse(path: Path, file: str) -> ast.Module:
    """Parse a Python file. Raise `ValueError`, with the reason, for a file that is left out."""
    if not file.isprintable():
        raise ValueError("its name is not UTF-8, or holds a control character")
    if path.is_symlink() or not path.is_file():
        raise ValueError("it is a link, or no ordinary file")
    if path.stat().st_size > _MAX_SOURCE_BYTES:
        raise ValueError(f"it is larger than {_MAX_SOURCE_BYTES // 2**20} MiB")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(path.read_bytes())


def _read(path: Path, file: str) -> _SourceFile:
    try:
        tree = _parse(path, file)
        return _SourceFile(
            calls=list(_compile_calls(file, tree)),
            imports=_imported(tree),
            run=_how_to_run(file, tree),
            effect=first_effect(tree),
            needs_arguments=needs_arguments(tree),
        )
    except SyntaxError as error:
        return _SourceFile(problem=f"it has a syntax error in line {error.lineno or 1}")
    except (RecursionError, MemoryError):
        return _SourceFile(problem="it is nested too deeply")
    except OSError as error:
        return _SourceFile(problem=f"it cannot be read: {error.strerror}")
    except ValueError as error:
        return _SourceFile(problem=str(error))


class _SourceFiles:
    """The project's Python files, the shallowest first."""

    def __init__(self, root: Path) -> None:
        paths = sorted(python_files(root), key=lambda path: (len(path.parts), path))
        self.by_file: dict[str, _SourceFile] = {}
        self._by_module: dict[str, list[str]] = {}
        for path in paths:
            file = path.relative_to(root).as_posix()
            self.by_file[file] = _read(path, file)
            module = path.stem
            if module == "__init__":
                module = path.parent.name
            self._by_module.setdefault(module, []).append(file)

    def reached_from(self, file: str) -> list[str]:
        """Return the file and all project files that it may import, directly or not."""
        reached = [file]
        seen = {file}
        for importer in reached:  # the list grows during the loop
            imported: set[str] = set()
            for module in self.by_file[importer].imports:
                imported.update(self._by_module.get(module, ()))
            reached += sorted(imported - seen)
            seen |= imported
        return reached


def _hazard(reached: list[str], sources: _SourceFiles) -> str:
    """Return why running the first of these files may do harm, or an empty string."""
    for file in reached:
        source = sources.by_file[file]
        subject = "it"
        if file != reached[0]:
            subject = f"it imports {file}, which"
        if source.effect:
            return f"{subject} {source.effect}"
        if source.problem:
            return f"{subject} was not read"
    return ""


def _classify_script(file: str, run: list[str], reached: list[str], sources: _SourceFiles) -> Script:
    """Decide whether to enable, suggest or leave out a script that leads to a compile."""
    source = sources.by_file[file]
    words = words_in(Path(file).stem)
    hazard = _hazard(reached, sources)
    if words & _MAINTENANCE_WORDS:
        return Script(file, run, "left out", "by its name, it does something other than run the model")
    if not words & _WORKLOAD_WORDS:
        if hazard:
            return Script(file, run, "left out", hazard)
        if not source.calls:
            return Script(file, run, "left out", "it only imports code that compiles")
    if hazard:
        reason = hazard
    elif not source.calls or "torch" not in source.imports:
        reason = "it does not compile with torch itself"
    elif source.needs_arguments:
        reason = "it needs arguments"
    elif run != _USUAL_COMMAND:
        reason = "how to run it is a guess"
    else:
        return Script(file, run, "enabled")
    return Script(file, run, "suggested", reason)


def look_through(root: Path) -> Sites:
    """Search the project for code that compiles, and for the scripts and tests that lead to it."""
    sources = _SourceFiles(root)
    compiling = [file for file, source in sources.by_file.items() if source.calls]
    runs = {file: source.run for file, source in sources.by_file.items() if source.run and compiling}
    scripts: list[Script] = []
    offered = 0
    covered: set[str] = set()
    # Scripts named `train` come first, and tests last.
    for file in sorted(runs, key=lambda file: ("pytest" in runs[file], Path(file).stem != "train")):
        reached = sources.reached_from(file)
        if not any(sources.by_file[imported].calls for imported in reached):
            continue
        script = _classify_script(file, runs[file], reached, sources)
        if script.status == "suggested" and offered >= MAX_SITES:
            script = Script(file, script.run, "left out", f"only {MAX_SITES} scripts are written to the config")
        if script.status != "left out":
            offered += 1
            covered.update(reached)
        scripts.append(script)
    calls: list[CompileCall] = []
    for file in compiling:
        if file not in covered:
            calls += sources.by_file[file].calls
    unread = {file: source.problem for file, source in sources.by_file.items() if source.problem}
    return Sites(scripts, calls, unread)
