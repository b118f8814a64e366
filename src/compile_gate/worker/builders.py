"""Construction of the function that a variant calls. The gate's own builders and those of plugins get the same call."""

import pkgutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compile_gate.declare import Call, DeclarationError, Workload
from compile_gate.errors import GateError
from compile_gate.plugins import BuildContext, BuildFunction, BuiltModel, ExportError
from compile_gate.schema.protocol import Prepare
from compile_gate.schema.variants import Builder, RandomNumbers, Trait, Variant
from compile_gate.text.wording import quote
from compile_gate.torch_compat import caches, frames, inductor, stance
from compile_gate.worker import blame, imports, plugin_modules, saved_models
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.suites import Case
from compile_gate.worker.values.recording import file_of
from compile_gate.worker.workload.driver import WorkloadError
from compile_gate.worker.workload.workload_tensors import WorkloadTensors


def enter(undo: ExitStack, variant: Variant) -> None:
    """Configure torch for the variant until `undo` closes. Call this before the factory runs."""
    if variant.compiled:
        caches.ignore_precompiled_frames(undo)
        caches.extend_keys(undo)
    else:
        stance.force_eager(undo)
    if variant.random_numbers is RandomNumbers.ALIGNED:
        inductor.align_random_numbers(undo)


def eager(context: BuildContext) -> Callable[..., Any]:
    return context.workload.fn


def torch_compile(context: BuildContext) -> Callable[..., Any]:
    compiled: Callable[..., Any] = torch.compile(context.workload.fn, **context.settings)
    return compiled


class _RequestedBuild:
    """The `BuildContext` of one variant of a case."""

    def __init__(self, case: Case, request: Prepare, workload: Workload) -> None:
        self.workload = workload
        self.device = torch.device(request.device)
        self.settings: Mapping[str, Any] = dict(case.compile_kwargs)
        self._finished = file_of(Path(request.folder), request.variant, "model")  # a link to such a build's folder
        self.earlier_folder = None
        if request.is_only_timed and self._finished.exists():
            self.earlier_folder = self._finished.resolve()

    @cached_property
    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="model-", dir=self._finished.parent))

    def offer_folder(self) -> None:
        """Let later builds load what this one has saved, unless another build was first."""
        with suppress(FileExistsError):
            self._finished.symlink_to(self.folder)

    @cached_property
    def tensors(self) -> WorkloadTensors:
        return WorkloadTensors(self.workload)

    @cached_property
    def module(self) -> nn.Module:
        """The workload's function as a module.

        The models that a plain function uses become submodules, so that their tensors have names.
        """
        if isinstance(self.workload.fn, nn.Module):
            return self.workload.fn
        models = [module for path, module in self.tensors.named_modules() if not path]
        holder: Any = nn.Module()
        holder.training = any(model.training for model in models)
        holder.parts = nn.ModuleList(dict.fromkeys(models))
        holder.forward = self.workload.fn
        module: nn.Module = holder
        return module

    @cached_property
    def example(self) -> Call:
        return self.tensors.calls[self.tensors.largest_call()]


def _function_of(builder: Builder, request: Prepare) -> BuildFunction:
    if builder.source:
        function: BuildFunction = pkgutil.resolve_name(builder.source)
        return function
    if builder.name not in request.plugin_builders:
        raise GateError(f"No plugin provides the compiler {quote(builder.name)}.")
    return plugin_modules.function_of(request.plugin_builders[builder.name], "BUILDERS", builder.name)


def _build_ahead_of_time(
    builder: Builder, request: Prepare, context: _RequestedBuild, observers: Observers
) -> Callable[..., Any]:
    """Run a builder that does its work before the first call, in the modes of the workload's calls."""
    workload = context.workload
    if workload.grad and builder.source:
        raise DeclarationError(f'Workload: compiler="{builder.name}" is for inference, so it cannot have grad=True')
    if Trait.TORCH_KERNELS not in builder.traits:
        imports.note_a_builder(builder.source.partition(":")[0] or request.plugin_builders.get(builder.name, ""))
    with torch.set_grad_enabled(workload.grad), workload.context() if workload.context else nullcontext():
        built = _function_of(builder, request)(context)
    context.offer_folder()
    if isinstance(built, BuiltModel):
        built = saved_models.load(built, builder, context, context.tensors.calls, observers)
    if not callable(built):
        raise TypeError(f"a builder returns a function or a BuiltModel, not a {type(built).__name__}")
    if Trait.TORCH_KERNELS in builder.traits:  # a hook into torch counts its runs
        return built
    return observers.dynamo.counted(built, None, optimized=True)


def build(case: Case, request: Prepare, workload: Workload, observers: Observers) -> Callable[..., Any]:
    """Return the function that this variant calls, as its builder makes it."""
    if request.variant.compiled and workload.self_compiled:
        return workload.fn
    if not request.variant.compiled and not case.spec.eager_only:
        observers.dynamo.count_code_that_ignores_the_stance()
    builder = case.spec.builder(request.variant)
    context = _RequestedBuild(case, request, workload)
    if not builder.is_ahead_of_time:
        function = _function_of(builder, request)(context)
        assert callable(function)
        return function
    try:
        return _build_ahead_of_time(builder, request, context, observers)
    except (ExportError, WorkloadError, DeclarationError, GateError):
        raise
    except Exception as error:
        if blame.is_fault_of_the_machine(error):
            raise
        frames.print_traceback(error)
        raise GateError(f"The builder {quote(builder.name)} raised {frames.quoted(error)}.") from None
