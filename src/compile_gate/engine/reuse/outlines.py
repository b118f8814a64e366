"""Works out which of the source files that a case imported it actually uses.

A suite or a package may import many models, of which a case runs one. The others can affect it only through code that
runs on import. A file is used if code in it ran, or if used code names one of its functions or classes. Following names
covers the code that only the compiled build reaches.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from compile_gate.engine.cache import digest
from compile_gate.schema.record import Record

# These decorators are harmless. Any other may call or register what it decorates, which then counts as used.
_INERT_DECORATORS = {
    *("case", "dataclass", "property", "setter", "cached_property", "staticmethod", "classmethod", "abstractmethod"),
    *("overload", "override", "cache", "lru_cache", "contextmanager", "no_grad", "inference_mode", "disable"),
}
_ENVIRONMENTS = ("environ", "environb")
_METHODS_FOR_ONE_NAME = ("get", "pop", "setdefault", "update")
# This marker is added to the names that code mentions if that code may scan the environment.
_SCAN = "<scan of the environment>"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(Record):
    """A top-level function or class, with its lines and the names that it mentions."""

    name: str
    first_line: int
    last_line: int
    mentions: frozenset[str]


class Outline(Record):
    """A summary of a source file: what runs on import, and what it defines."""

    on_import: str  # the digest of the code that importing the file runs
    mentions: frozenset[str]  # the names in that code
    definitions: tuple[Definition, ...]


def _may_scan_environment(tree: ast.AST) -> bool:
    """Whether the code uses `os.environ` for anything but single variables."""
    uses = set()
    for_one_name = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _ENVIRONMENTS:
                uses.add(node)
            case ast.Attribute(value=table, attr=method) if method in _METHODS_FOR_ONE_NAME:
                for_one_name.add(table)
            case ast.Subscript(value=table) | ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[table]):
                for_one_name.add(table)
    return not uses <= for_one_name


def _mentions(tree: ast.AST, *, strings: bool) -> Iterator[str]:
    """Yield the names that code mentions, including string literals that look like names if `strings` is set.

    A plain import does not count as a mention. `import ... as` does, because the alias is not followed.
    """
    if _may_scan_environment(tree):
        yield _SCAN
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name, asname=str()):
                yield name
            case ast.Constant(value=str(name)) if strings and name.isidentifier():
                yield name


def _is_inert(node: _Function | ast.ClassDef) -> bool:
    """Whether none of a definition's decorators can call or register it."""
    for decorator in node.decorator_list:
        function = decorator.func if isinstance(decorator, ast.Call) else decorator
        name = getattr(function, "id", getattr(function, "attr", ""))
        if name not in _INERT_DECORATORS:
            return False
    return True


def _strip_to_import_time(node: _Function | ast.ClassDef) -> None:
    """Remove, in place, the parts of a definition that do not run on import."""
    if isinstance(node, ast.ClassDef):
        node.body = [
            statement for statement in node.body if not (isinstance(statement, _Function) and _is_inert(statement))
        ]
    else:
        node.body = []
        node.decorator_list = []
        node.returns = None
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None


def outline_of(source: bytes) -> Outline | None:
    """Return the outline of Python source, or None if it cannot be parsed."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    definitions = []
    registered = set()
    for node in tree.body:
        if isinstance(node, _Function | ast.ClassDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            names = frozenset(_mentions(node, strings=True))
            last = node.end_lineno or first
            definitions.append(Definition(name=node.name, first_line=first, last_line=last, mentions=names))
            if _is_inert(node):
                _strip_to_import_time(node)
            else:
                registered.add(node.name)
    mentions = frozenset({*_mentions(tree, strings=False), *registered})
    return Outline(on_import=digest(ast.dump(tree)), mentions=mentions, definitions=tuple(definitions))


def _reachable(outlines: Mapping[str, Outline], ran: Iterable[tuple[str, int]]) -> tuple[set[str], set[str]]:
    """Return the files with code that may run, and the names that such code mentions."""
    by_name: dict[str, list[tuple[str, Definition]]] = defaultdict(list)
    for file, outline in outlines.items():
        for definition in outline.definitions:
            by_name[definition.name].append((file, definition))
    used = set()
    waiting = [name for outline in outlines.values() for name in outline.mentions]
    for file, line in ran:
        used.add(file)
        if file not in outlines:
            continue
        for definition in outlines[file].definitions:
            if definition.first_line <= line <= definition.last_line:
                waiting += definition.mentions
    names = set()
    while waiting:
        name = waiting.pop()
        names.add(name)
        for file, definition in by_name.pop(name, ()):
            used.add(file)
            waiting += definition.mentions
    return used, names


def unused(outlines: Mapping[str, Outline], ran: Iterable[tuple[str, int]]) -> set[str]:
    """Return the files that were only imported. `ran` holds the file and first line of each function that ran."""
    used, _ = _reachable(outlines, ran)
    return outlines.keys() - used


def may_scan_environment(outlines: Mapping[str, Outline], ran: Iterable[tuple[str, int]]) -> bool:
    """Whether code that may run scans the environment. This covers the compiled build, whose reads are not recorded."""
    _, names = _reachable(outlines, ran)
    return _SCAN in names
