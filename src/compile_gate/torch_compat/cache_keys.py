"""Additions to the keys of torch's graph caches, which leave out code that is plugged into the compiler.

torch identifies a custom pass only by its `uuid()`, and a custom pattern, lowering or decomposition not at all. Here,
an installed library's code is identified by its version and its file's contents. The project's own code may depend on
any state, so its graphs get a key that no other build has. Kernels stay cached either way, by their source.

Only the hook `cache_keys` imports this file, so it may import Inductor's modules.
"""

import contextvars
import functools
import hashlib
import inspect
import sys
import sysconfig
import traceback
import types
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch._inductor import codecache, decomposition, graph, lowering, pattern_matcher, virtualized
from torch._inductor.codegen import common

from compile_gate.system import debug_log
from compile_gate.torch_compat import frames, hooks
from compile_gate.torch_compat.libraries import installed_path
from compile_gate.torch_compat.patches import replace

_PROJECT_CODE = "project code"
_COMPILER_MODULES = ("torch._inductor", "torch._functorch", "torch._decomp")
# These modules are not searched for patches: generated code, and the loader of AOTInductor packages. The gate's
# `sitecustomize` wraps that loader from outside the gate's folder.
_SKIPPED_MODULES = ("torch._inductor.runtime.compile_tasks.", "torch._inductor.package")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# The compiler's modules import functions of these packages, which is not a patch. Which modules are loaded depends on
# whether the last graph came from the cache, so counting them would make keys differ from run to run.
_DEPENDENCIES = (
    "torchgen",
    "functorch",
    "triton",
    "sympy",
    "mpmath",
    "numpy",
    "jinja2",
    "filelock",
    "typing_extensions",
)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_SEQUENCES = (list, tuple, set, frozenset)


@functools.cache
def _origin(file: str) -> str | None:
    """Return a text that identifies a file's code in a cache key, or None for torch, Python and the gate.

    torch's dependencies give None too. Any other library's file gives its package, version and hash. All remaining
    files give `_PROJECT_CODE`.
    """
    if frames.in_torch(file) or file.startswith((frames.GATE, "<frozen")):
        return None
    path = installed_path(file)
    if path is None:
        if file.startswith(_STANDARD_LIBRARY):
            return None
        debug_log.log.debug("%s is plugged into the compiler, so no graph comes from the cache", file)
        return _PROJECT_CODE
    package = Path(path).parts[0].removesuffix(".py")
    if package in _DEPENDENCIES:
        return None
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    return f"{package} {version} {hashlib.sha256(Path(file).read_bytes()).hexdigest()}"


def _file_of(value: object) -> str | None:
    """Return the file that defines a function, a class, or an object's class."""
    if type(value) is types.FunctionType:
        if not value.__code__.co_filename.startswith("<"):
            return value.__code__.co_filename
        module = value.__globals__.get("__name__")  # a generated method, such as a dataclass's, or `python -c`
    elif issubclass(type(value), type):
        module = value.__module__
    else:
        module = type(value).__module__
    if module == "__main__":  # it may have no file
        return "__main__"
    file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__")
    if isinstance(file, str):
        return file
    return None


def _wrapped_objects(value: Any) -> Iterator[object]:
    """Yield what a function or a pattern wraps. torch wraps whatever is registered with it several times."""
    kind = type(value)
    if kind is types.FunctionType:
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                yield cell.cell_contents
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind is types.MethodType:
        yield from (value.__func__, value.__self__)
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif issubclass(kind, pattern_matcher.PatternEntry):
        yield from vars(value).values()
    elif callable(value) and not issubclass(kind, (type, *_OPERATORS)):
        yield inspect.getattr_static(value, "__wrapped__", None)


def _reachable(root: object) -> Iterable[object]:
    """Return `root` and all that it wraps, at any depth."""
    found, waiting = {}, [root]
    while waiting:
        value = waiting.pop()
        if id(value) not in found:
            found[id(value)] = value
            waiting.extend(_wrapped_objects(value))
    return found.values()


def _name(value: object) -> str:
    """Name a part of a lowering, so that two of torch's own lowerings can be told apart."""
    if type(value) is types.FunctionType:
        return f"{value.__code__.co_name}:{value.__code__.co_firstlineno}"
    if issubclass(type(value), (str, *_OPERATORS)):
        return str(value)
    return ""


def _holds_code(setting: object) -> bool:
    """Whether a setting is or contains a callable, or an object of a class from the project or a library."""
    if isinstance(setting, Mapping):
        return any(map(_holds_code, setting.values()))
    if isinstance(setting, _SEQUENCES):
        return any(map(_holds_code, setting))
    file = _file_of(setting)
    return callable(setting) or bool(file and _origin(file))


def _settings() -> Iterator[object]:
    """Yield the compiler settings that were assigned or given as `options`, and the custom backend passes.

    The config's entries are read directly, because reading a deprecated setting by name gives a warning.
    """
    configs: list[Any] = [torch._inductor.config, torch._functorch.config]
    for config in configs:
        for entry in config._config.values():
            value = entry.user_override
            if isinstance(value, contextvars.ContextVar):
                value = value.get()
            yield value
    yield list(common.custom_backend_passes.values())


def _patterns(value: Any) -> Iterator[object]:
    """Yield the patterns of a pattern matcher, or of a list or a dict of them."""
    candidates = [value]
    if type(value) is list:
        candidates = value
    elif type(value) is dict:
        candidates = list(value.values())
    for candidate in candidates:
        if not issubclass(type(candidate), pattern_matcher.PatternMatcherPass):
            return
        for entries in candidate.patterns.values():
            yield from entries


def _compiler_members() -> Iterator[object]:
    """Yield the functions, classes, methods and patterns in the compiler's modules, any of which may be patched."""
    for name, module in list(sys.modules.items()):
        if not name.startswith(_COMPILER_MODULES) or name.startswith(_SKIPPED_MODULES):
            continue
        for value in list(getattr(module, "__dict__", {}).values()):
            if not callable(value):
                yield from _patterns(value)
                continue
            yield value
            if issubclass(type(value), type) and value.__module__ == name:
                yield from vars(value).values()


def _other_extensions() -> Iterator[object]:
    """Yield code generators, handlers such as `V.choices`, and what a custom backend passed to `compile_fx`."""
    for generators in common.device_codegens.values():
        yield from vars(generators).values()
    yield from map(type, vars(virtualized.threadlocal).values())
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if "inner_compile" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            yield frame.f_locals.get("inner_compile")


class _Extensions:
    """A finder of the code that is plugged into the compiler.

    Each object is inspected once. A reference to it is kept, so that its id cannot be reused.
    """

    def __init__(self) -> None:
        self.implicit_fallbacks: set[object] = set()
        self.unique = uuid.uuid4().hex
        self._origins: dict[int, tuple[object, set[str]]] = {}
        self._descriptions: dict[tuple[object, int], tuple[object, str]] = {}

    def _origins_of(self, root: object) -> set[str]:
        if id(root) not in self._origins:
            code = (value for value in _reachable(root) if callable(value))
            files = filter(None, map(_file_of, code))
            self._origins[id(root)] = root, set(filter(None, map(_origin, files)))
        return self._origins[id(root)][1]

    def _describe(self, operator: object, function: object) -> str:
        key = (operator, id(function))
        if key not in self._descriptions:
            names = sorted(set(map(_name, _reachable(function))))
            self._descriptions[key] = function, f"{_name(operator)} {names}"
        return self._descriptions[key][1]

    def key(self, decompositions: Mapping[Any, Any]) -> str:
        """Return a hash of the compiler's extensions, or a key unique to this build if no hash can cover them."""
        if any(map(_holds_code, _settings())):
            return self.unique
        origins: set[str] = set()
        descriptions = []
        for table in (lowering.lowerings, decomposition.decompositions, decompositions):
            for operator, function in list(table.items()):
                if operator not in self.implicit_fallbacks:
                    origins |= self._origins_of(function)
                    descriptions.append(self._describe(operator, function))
        for member in (*_compiler_members(), *_other_extensions()):
            origins |= self._origins_of(member)
        if _PROJECT_CODE in origins:
            return self.unique
        return hashlib.sha256(repr((sorted(origins), sorted(descriptions))).encode()).hexdigest()


def cover_extensions(undo: ExitStack, unique_keys: set[str]) -> None:
    """Extend the keys of Inductor's and AOTAutograd's graph caches, until `undo` closes.

    `unique_keys` gets each key that no other build will have.
    """
    extensions = _Extensions()
    details_type: Any = codecache.FxGraphHashDetails  # both caches hash all attributes of one of these
    graph_module: Any = graph
    create, make_fallback = details_type.__init__, graph_module.make_fallback

    @functools.wraps(create)
    def create_with_extensions(details: Any, *args: Any, **kwargs: Any) -> None:
        create(details, *args, **kwargs)
        details.gate_extensions = uuid.uuid4().hex  # if the extensions cannot be read, no cached graph may be used
        with hooks.guard("cache_keys"):
            aot_config = getattr(details, "aot_config", None)
            decompositions = getattr(aot_config, "decompositions", None) or {}
            details.gate_extensions = extensions.key(decompositions)
            if details.gate_extensions == extensions.unique:
                unique_keys.add(extensions.unique)

    def note_implicit_fallback(operator: object, *args: Any, **kwargs: Any) -> Any:
        """Note a fallback that Inductor adds while it compiles, so that the key can leave it out.

        A process whose graphs all came from the cache lacks these fallbacks, and would get another key.
        """
        extensions.implicit_fallbacks.add(operator)
        return make_fallback(operator, *args, **kwargs)

    replace(undo, details_type, "__init__", create_with_extensions)
    replace(undo, graph, "make_fallback", note_implicit_fallback)
