"""Construction of the function that a variant calls: eager, compiled or exported."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from compile_gate.declare import Workload
from compile_gate.schema.protocol import Prepare
from compile_gate.schema.variants import RandomNumbers, Variant
from compile_gate.torch_compat import caches, inductor, stance
from compile_gate.worker import exporting
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.suites import Case
from compile_gate.worker.values.recording import file_of


def enter(undo: ExitStack, variant: Variant) -> None:
    """Configure torch for the variant until `undo` closes. Call this before the factory runs."""
    if variant.compiled:
        caches.ignore_precompiled_frames(undo)
        caches.extend_keys(undo)
    else:
        stance.force_eager(undo)
    if variant.random_numbers is RandomNumbers.ALIGNED:
        inductor.align_random_numbers(undo)


def build(case: Case, request: Prepare, workload: Workload, observers: Observers) -> Callable[..., Any]:
    """Return the function that this variant calls: the workload's own, or its compiled or exported form."""
    if not request.variant.compiled and not case.spec.eager_only:
        observers.dynamo.count_code_that_ignores_the_stance()
    if not request.variant.compiled or workload.self_compiled:
        return workload.fn
    if case.spec.compiler == "aoti":
        file = file_of(Path(request.folder), request.variant).with_suffix(".pt2")
        only_timed = not request.readings and not request.recorded
        return exporting.build(workload, case.compile_kwargs, observers, file, reuse=only_timed)
    compiled: Callable[..., Any] = torch.compile(workload.fn, **case.compile_kwargs)
    return compiled
