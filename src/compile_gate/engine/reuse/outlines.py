"""Which of the sources that a case imported it also uses.

A suite or a package imports many models, and a case runs one. Of the others, only what runs on import can affect it.
A source is used if code in it ran, or if code that is used names one of its functions or classes. The names cover
what only the compiled build reaches.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from compile_gate.engine.cache import digest
from compile_gate.schema.record import Record

# Any other decorator may call or register what it decorates, which then counts as used.
_INERT_DECORATORS = {
    *("case", "dataclass", "property", "setter", "cached_property", "staticmethod", "classmethod", "abstractmethod"),
    *("overload", "override", "cache", "lru_cache", "contextmanager", "no_grad", "inference_mode", "disable"),
}
_ENVIRONMENTS = ("environ", "environb")
_METHODS_FOR_ONE_NAME = ("get", "pop", "setdefault", "update")
_SCAN = "<scan of the environment>"  # it stands among the names that code mentions
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(Record):
    """A function or a class at the top of a file."""

    name: str
    first_line: int
    last_line: int
    mentions: frozenset[str]


class Outline(Record):
    on_import: str  # the digest of the code that importing the file runs
    mentions: frozenset[str]  # the names in that code
    definitions: tuple[Definition, ...]


def _may_scan_environment(tree: ast.AST) -> bool:
    """Whether the code uses `os.environ` for anything but single variables."""
    uses, for_one_name = set(), set()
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
    """An import alone uses nothing. One under another name does, since that name is not followed."""
    if _may_scan_environment(tree):
        yield _SCAN
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name, asname=str()):
                yield name
            case ast.Constant(value=str(name)) if strings and name.isidentifier():
                yield name


def _is_inert(node: _Function | ast.ClassDef) -> bool:
    called = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
    return all(getattr(each, "id", getattr(each, "attr", "")) in _INERT_DECORATORS for each in called)


def _strip(node: _Function | ast.ClassDef) -> None:
    """Leave only the part of a definition that runs on import."""
    if isinstance(node, ast.ClassDef):
        node.body = [each for each in node.body if not (isinstance(each, _Function) and _is_inert(each))]
    else:
        node.body, node.decorator_list, node.returns = [], [], None
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None


def outline_of(source: bytes) -> Outline | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    definitions, registered = [], set()
    for node in tree.body:
        if isinstance(node, _Function | ast.ClassDef):
            first = min(each.lineno for each in (node, *node.decorator_list))
            names = frozenset(_mentions(node, strings=True))
            last = node.end_lineno or first
            definitions.append(Definition(name=node.name, first_line=first, last_line=last, mentions=names))
            if _is_inert(node):
                _strip(node)
            else:
                registered.add(node.name)
    mentions = frozenset({*_mentions(tree, strings=False), *registered})
    return Outline(on_import=digest(ast.dump(tree)), mentions=mentions, definitions=tuple(definitions))


def _reached(outlines: Mapping[str, Outline], ran: Iterable[tuple[str, int]]) -> tuple[set[str], set[str]]:
    """Return the files with code that may run, and the names that such code mentions."""
    by_name: dict[str, list[tuple[str, Definition]]] = defaultdict(list)
    for file, outline in outlines.items():
        for definition in outline.definitions:
            by_name[definition.name].append((file, definition))
    used, waiting = set(), [name for outline in outlines.values() for name in outline.mentions]
    for file, line in ran:
        used.add(file)
        for definition in outlines[file].definitions if file in outlines else ():
            waiting += definition.mentions if definition.first_line <= line <= definition.last_line else ()
    names = set()
    while waiting:
        name = waiting.pop()
        names.add(name)
        for file, definition in by_name.pop(name, ()):
            used.add(file)
            waiting += definition.mentions
    return used, names


def unused(outlines: Mapping[str, Outline], ran: Iterable[tuple[str, int]]) -> set[str]:
    """The files that were only imported. `ran` holds the file and first line of each function that ran."""
    used, _ = _reached(outlines, ran)
    return outlines.keys() - used


def may_scan_environment(outlines: Mapping[str, Outline], ran: Iterable[tuple[str, int]]) -> bool:
    """Whether code that may run scans the environment. This covers the compiled build, in which no hook watches."""
    _, names = _reached(outlines, ran)
    return _SCAN in names
