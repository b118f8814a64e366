"""Import of a suite file, and expansion of its declarations into cases."""

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compile_gate import declare
from compile_gate.schema.cases import CaseSpec, suite_name
from compile_gate.schema.protocol import Load, Loaded
from compile_gate.schema.record import Location
from compile_gate.schema.variants import Trait, builder_named
from compile_gate.text.masking import mask_labels, remember_parameters
from compile_gate.text.wording import suggest
from compile_gate.torch_compat import frames, inductor
from compile_gate.worker import imports
from compile_gate.worker.workload.driver import seed_everything


@dataclass(frozen=True)
class Case:
    """A factory with one choice of its parameters and compile settings.

    `given` holds the command line's text for each argument that was set there and is not part of the case's id.
    """

    spec: CaseSpec
    factory: Callable[..., Any]
    params: dict[str, Any]
    compile_kwargs: dict[str, Any]
    given: dict[str, str]


def _import(path: Path, name: str) -> None:
    """Import the file at `path` as the module `name`, after its parent package."""
    package = name.removesuffix(f".{path.stem}")
    if package != name:
        importlib.import_module(package)
    spec = importlib.util.spec_from_file_location(name.replace(path.stem, path.stem.replace(".", "_")), path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dynamo imports a frame's module by name
    spec.loader.exec_module(module)


def _parse_value(text: str, known: dict[str, Any]) -> Any:
    """Parse a command-line value as a declared value of that name, a dtype, a Python literal, or else plain text."""
    if text in known:
        return known[text]
    if known and all(isinstance(value, str) for value in known.values()):
        return text
    dtype = vars(torch).get(text)
    takes_dtypes = any(type(declared) is torch.dtype for declared in known.values())
    if isinstance(dtype, torch.dtype) and takes_dtypes:
        return dtype
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _check_settings(name: str, settings: dict[str, Any]) -> None:
    """Raise `DeclarationError` for an unknown compile mode, backend or Inductor option."""
    backend = settings.get("backend", "inductor")
    known: dict[str, tuple[list[Any], list[str]]] = {"mode": ([settings.get("mode", "default")], list(declare.MODES))}
    if isinstance(backend, str) and backend != "inductor":
        known["backend"] = ([backend], torch.compiler.list_backends(exclude_tags=()))
    elif backend == "inductor" and settings.get("options"):
        option_names = inductor.option_names()
        if option_names is not None:
            known["option"] = ([key.replace("-", "_") for key in settings["options"]], option_names)
    for what, (values, choices) in known.items():
        for value in values:
            if value not in choices:
                raise declare.DeclarationError(f"case: {name}: unknown {what} {value!r}.{suggest(str(value), choices)}")


class Suite:
    """An imported suite file, with its cases by id."""

    def __init__(self, request: Load) -> None:
        self.tree = request.tree
        self._request = request
        self._used: set[str] = set()
        remember_parameters(request.params)
        path = Path(request.tree.root, request.suite_file)
        name = imports.enter(request.tree, path)
        seed_everything(0)
        sys.argv[:] = [str(path)]
        _import(path, name)
        self.cases: dict[str, Case] = {}
        for declaration in declare.declared:
            home = Path(inspect.unwrap(declaration.factory).__code__.co_filename)
            if home.name.startswith("gate_") and home.resolve() != path.resolve():
                continue  # it belongs to a suite that this one imports
            for case in self._expand(declaration):
                first = self.cases.setdefault(case.spec.id, case)
                if first is not case:
                    raise declare.DeclarationError(
                        f"two cases have the id {case.spec.id!r}, at {first.spec.location} and "
                        f"{case.spec.location}. Rename one."
                    )

    def _expand(self, declaration: declare.Declaration) -> Iterator[Case]:
        """Yield a case for each combination of the declaration's parameters, with the command line's overrides."""
        factory = declaration.factory
        axes = dict(declaration.axes)
        given = {}
        arguments = list(inspect.signature(factory).parameters)[1:]
        for name, texts in self._request.params.items():
            if name in axes:
                axes[name] = {text: _parse_value(text, axes[name]) for text in texts}
            elif name in arguments and len(texts) == 1:
                given[name] = texts[0]
            elif name in arguments:
                axes[name] = {text: _parse_value(text, {}) for text in texts}
            else:
                continue
            self._used.add(name)
        axes = {name: mask_labels(axis) for name, axis in axes.items()}  # ids become the names of files
        code = inspect.unwrap(factory).__code__
        location = Location(file=frames.relative(code.co_filename), line=code.co_firstlineno)
        stem = f"{suite_name(Path(self._request.suite_file).name)}/{factory.__name__}"
        for labels in declare.grid(axes):
            values = {name: axes[name][label] for name, label in labels.items()}
            settings = declaration.compile_kwargs | {name: values.pop(name) for name in declaration.compile_axes}
            compiler = settings.pop("compiler")
            if Trait.TORCH_KERNELS in builder_named(compiler).traits:
                _check_settings(factory.__name__, settings)
            point = ",".join(f"{name}={label}" for name, label in labels.items())
            spec = CaseSpec(
                id=f"{stem}[{point}]" if point else stem,
                suite_file=self._request.suite_file,
                location=location,
                mode=settings.get("mode", "default"),
                devices=declaration.devices,
                requires=declaration.requires,
                timeout_s=declaration.timeout_s,
                eager_only=bool(declaration.eager_only),
                exclusive=bool(declaration.exclusive),
                ranks=declaration.ranks,
                simulate=declaration.simulate,
                compiler=compiler,
            )
            given_values = {name: _parse_value(text, {}) for name, text in given.items()}
            yield Case(spec, factory, values | given_values, settings, given)

    def describe(self) -> Loaded:
        """Return the specs of the cases, and the command-line parameters that they used."""
        return Loaded(cases=tuple(case.spec for case in self.cases.values()), used_params=tuple(sorted(self._used)))
