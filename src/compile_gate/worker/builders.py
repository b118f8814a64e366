"""Construction of the function that a variant calls: eager, compiled or exported."""

import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from compile_gate.declare import Workload
from compile_gate.schema.protocol import Prepare
from compile_gate.schema.variants import RandomNumbers, Variant
from compile_gate.torch_compat import caches, inductor, stance
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.suites import Case


def enter(undo: ExitStack, variant: Variant) -> None:
    """Configure torch for the variant until `undo` closes. Call this before the factory runs."""
    if variant.compiled:
        caches.ignore_precompiled_frames(undo)
        caches.extend_keys(undo)
    else:
        stance.force_eager(undo)
    if variant.random_numbers is RandomNumbers.ALIGNED:
        inductor.align_random_numbers(undo)


class BuildFunction(Protocol):
    """The function of a builder. `schema/variants.py` holds the registry of builders."""

    def __call__(self, case: Case, request: Prepare, workload: Workload, observers: Observers) -> Callable[..., Any]:
        """Return the function that the build calls in place of `workload.fn`."""


def eager(case: Case, request: Prepare, workload: Workload, observers: Observers) -> Callable[..., Any]:
    """Return the workload's own function, and watch that it runs no compiled code."""
    if not case.spec.eager_only:
        observers.dynamo.count_code_that_ignores_the_stance()
    return workload.fn


def torch_compile(case: Case, request: Prepare, workload: Workload, observers: Observers) -> Callable[..., Any]:
    """Return the workload's function, compiled with the case's settings."""
    compiled: Callable[..., Any] = torch.compile(workload.fn, **case.compile_kwargs)
    return compiled


def build(case: Case, request: Prepare, workload: Workload, observers: Observers) -> Callable[..., Any]:
    """Return the function that this variant calls, as its builder makes it."""
    if request.variant.compiled and workload.self_compiled:
        return workload.fn
    build_function: BuildFunction = pkgutil.resolve_name(case.spec.builder(request.variant).source)
    return build_function(case, request, workload, observers)
