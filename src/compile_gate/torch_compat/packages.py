"""Helpers for AOTInductor: package an exported program, and watch the packages that any code loads and runs."""

import functools
import importlib
import os
import re
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from compile_gate.declare import Call
from compile_gate.system import pauses
from compile_gate.torch_compat import dynamo, entry_points, graph_hashes, hooks
from compile_gate.torch_compat.graph_shapes import GraphRun, GraphShapes
from compile_gate.torch_compat.inductor import KERNEL_RANGE
from compile_gate.torch_compat.patches import replace

_KERNEL_CALL = re.compile(r"^\s+(cpp_\w+)\(", re.MULTILINE)


@dataclass
class LoadedPackage:
    """An AOTInductor package that was loaded from a file."""

    size_bytes: int
    seconds: float  # the time of its quickest load
    code: str  # generated C++

    @property
    def code_hash(self) -> str:
        return graph_hashes.of_code(self.code)


def _generated_code(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        # A name is a hash and then `.kernel.cpp` or `.wrapper.cpp`. Sorting by its end gives every build one order.
        names = sorted((name for name in archive.namelist() if name.endswith(".cpp")), key=lambda name: name[-10:])
        return "\n".join(archive.read(name).decode(errors="replace") for name in names)


def watch(undo: ExitStack, graphs: dynamo.DynamoWatch) -> dict[Path, LoadedPackage]:
    """Return a dict that fills with the packages that are loaded from files.

    Each run of any package is counted in `graphs` as the run of a compiled graph.
    """
    found: dict[Path, LoadedPackage] = {}
    hooks.install("packages", undo, lambda changes: _collect_packages(changes, found, graphs))
    return found


def _collect_packages(undo: ExitStack, found: dict[Path, LoadedPackage], graphs: dynamo.DynamoWatch) -> None:
    package_module: Any = importlib.import_module(entry_points.PACKAGES)
    load, call = package_module.load_package, package_module.AOTICompiledModel.__call__

    @functools.wraps(load)
    def noted(path: Any, *args: Any, **kwargs: Any) -> Any:
        began = pauses.clock()
        model = load(path, *args, **kwargs)
        seconds = pauses.clock() - began
        if isinstance(path, (str, os.PathLike)) and Path(path).is_file():
            with hooks.guard("packages"):
                note(Path(path), model, seconds)
        return model

    def note(file: Path, model: Any, seconds: float) -> None:
        if file not in found:
            found[file] = LoadedPackage(file.stat().st_size, seconds, _generated_code(file))
        package = found[file]
        package.seconds = min(package.seconds, seconds)
        model.gate_kernels = _KERNEL_CALL.findall(package.code)
        model.gate_code_hash = package.code_hash

    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        if graphs.profiling:
            # The profiler cannot see generated C++ kernels in a package, so they are taken from its source.
            for name in vars(model).get("gate_kernels", ()):
                with torch._C._profiler._RecordFunctionFast(KERNEL_RANGE + name):
                    pass
        return call(model, *args, **kwargs)

    replace(undo, package_module, "load_package", noted)
    replace(undo, package_module.AOTICompiledModel, "__call__", graphs.counted(run, None, optimized=True))


def is_package(target: object) -> bool:
    """Whether a callable is a loaded AOTInductor package."""
    return type(target).__name__ == "AOTICompiledModel"


def graph_of(model: object) -> dynamo.Graph:
    """Return a loaded package as a graph. Only its hash is known, and only if it was loaded from a file."""
    code_hash = vars(model).get("gate_code_hash", "")
    return dynamo.Graph(ops=0, guards=0, autotuned=False, cpp_wrapper=True, position=None, hash=code_hash, operators=())


def check_fit(program: ExportedProgram, example: Call, call: Call) -> None:
    """Raise if a call does not fit the program that was exported with `example`.

    A package checks nothing, and would read a tensor of another shape or dtype as if it were the example.
    """
    pytree = torch.utils._pytree
    in_order = {name: call.kwargs[name] for name in example.kwargs if name in call.kwargs}
    leaves, structure = pytree.tree_flatten_with_path((call.args, in_order | call.kwargs))
    example_leaves, example_structure = pytree.tree_flatten_with_path((example.args, example.kwargs))
    if structure != example_structure:
        raise ValueError("it has other arguments")
    for (path, value), (_, expected) in zip(leaves, example_leaves, strict=True):
        if isinstance(value, torch.Tensor) and isinstance(expected, torch.Tensor) and value.dtype != expected.dtype:
            raise ValueError(f"{pytree.keystr(path)} is {value.dtype}, and not {expected.dtype}")
    program._check_input_constraints(leaves)


def graph_runs_of(program: ExportedProgram, example: Call) -> Callable[[Call], GraphRun] | None:
    """Return a function from a call to its run of the program's graph, or None if the shapes cannot be read."""
    shapes = None
    if hooks.works("graph_shapes"):
        with hooks.guard("graph_shapes"):
            shapes = GraphShapes(program.graph_module, dynamo.call_nodes(program.graph_module), is_exported=True)
    if shapes is None:
        return None
    kinds = [spec.kind for spec in program.graph_signature.input_specs]

    def run_of(call: Call) -> GraphRun:
        kwargs = {name: call.kwargs[name] for name in example.kwargs}
        given = iter(program.call_spec.in_spec.flatten_up_to((call.args, kwargs)))
        return GraphRun(shapes, [next(given) if kind is InputKind.USER_INPUT else None for kind in kinds])

    return run_of


def settings_for(compile_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return Inductor's options for a `mode` or `options`, without CUDA graphs, which a package does not have."""
    hooks.require("export")
    mode_options = torch._inductor.list_mode_options(compile_kwargs.get("mode", "default"))
    given = {name.replace("-", "_"): value for name, value in compile_kwargs.get("options", {}).items()}
    return {name: value for name, value in (mode_options | given).items() if name != "triton.cudagraphs"}


def make(program: ExportedProgram, settings: dict[str, Any], path: Path) -> None:
    """Compile an exported program into a package at `path`."""
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(settings))


def load(path: Path) -> Any:
    hooks.require("export")
    return torch._inductor.aoti_load_package(str(path))


def share_buffers(model: Any, buffers: Mapping[str, torch.Tensor]) -> None:
    """Let the package write to these tensors and not to its own copies, so that the gate sees and restores them."""
    shared = {name: buffers[name] for name in model.get_constant_fqns() if name in buffers}
    if shared:
        model.load_constants(shared, check_full_update=False, user_managed=True)
