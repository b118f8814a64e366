"""Turns a variation into a workload that declares it, so that it gets the same checks as any declared call."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from compile_gate.declare import Call, Do, Workload
from compile_gate.schema.variations import Variation
from compile_gate.torch_compat import caches
from compile_gate.worker.variations import arguments, model_changes, running
from compile_gate.worker.workload.driver import Driver


def with_variation(
    undo: ExitStack,
    workload: Workload,
    function: Callable[..., Any],
    variation: Variation,
    device: torch.device,
    folder: Path,
) -> Workload:
    """Make the declared calls once to compile them, and return the workload that ends with the varied call."""
    if variation.kind == "cold_cache":
        caches.stop_caching_graphs(undo)
    driver = Driver(workload, function, device, folder)
    try:
        running.warm_up(driver, variation)
    finally:
        driver.rewind()
    steps = driver.workload_tensors.steps
    position = [index for index, step in enumerate(steps) if isinstance(step, Call)][variation.call]
    changes = undo.enter_context(ExitStack())
    call = arguments.varied_call(driver.calls[variation.call], variation)

    def apply() -> None:
        model_changes.change_models(changes, driver, variation)
        arguments.restore_offsets(call, variation)

    calls = [*steps[:position], Do(apply), call, Do(changes.close)]
    workload = model_changes.in_other_mode(workload, variation, device)
    return dataclasses.replace(workload, calls=calls, verify=None, metrics={})
