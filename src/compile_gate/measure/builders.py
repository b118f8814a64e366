"""Turning a workload into the function that one variant calls."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from compile_gate.declare import Workload
from compile_gate.measure.internals import inductor
from compile_gate.records.variants import Builder, RandomNumbers, Variant


def enter(undo: ExitStack, variant: Variant) -> None:
    """Set torch up for the variant, before the factory runs."""
    if not variant.compiled:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    if variant.random_numbers is RandomNumbers.ALIGNED:
        inductor.align_random_numbers(undo)


def _as_declared(workload: Workload, compile_kwargs: dict[str, Any]) -> Callable[..., Any]:
    return workload.fn


def _compile(workload: Workload, compile_kwargs: dict[str, Any]) -> Callable[..., Any]:
    compiled: Callable[..., Any] = torch.compile(workload.fn, **compile_kwargs)
    return compiled


_BUILD = {Builder.EAGER: _as_declared, Builder.COMPILE: _compile, Builder.OWN: _as_declared}


def build(variant: Variant, workload: Workload, compile_kwargs: dict[str, Any]) -> Callable[..., Any]:
    builder = Builder.OWN if variant.compiled and workload.self_compiled else variant.builder
    return _BUILD[builder](workload, compile_kwargs)
