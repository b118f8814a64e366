"""Makes a build compile with the settings that `explain --tune` is trying, whoever calls `torch.compile` in it."""

import dataclasses
from collections import ChainMap
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from compile_gate.declare import Skipped, Workload
from compile_gate.schema.protocol import Prepare
from compile_gate.schema.tuned_builds import PrepareTuned
from compile_gate.schema.tuning import BLOCKS_KEY, COMPILED_KEY, CompileSettings
from compile_gate.torch_compat.compile_override import override_compile, report_earlier_compiles
from compile_gate.worker.suites import Case
from compile_gate.worker.workload.workload_tensors import WorkloadTensors


def _holds_repeated_blocks(module: nn.Module) -> bool:
    """Whether a module is a `ModuleList` or `Sequential` of two or more blocks of one class.

    A single layer of torch's, such as `nn.Linear`, does not count as a block.
    """
    if not isinstance(module, (nn.ModuleList, nn.Sequential)) or len(module) < 2:
        return False
    if len({type(block) for block in module}) > 1:
        return False
    block = module[0]
    is_one_layer = type(block).__module__.startswith("torch.") and not any(block.children())
    return not is_one_layer and not isinstance(block, nn.ModuleList)


def _block_lists(workload: Workload) -> list[tuple[str, nn.Module]]:
    """Return the outermost lists of repeated blocks that a workload can reach, each with its path."""
    found = []
    inside: set[int] = set()
    for path, module in WorkloadTensors(workload).named_modules():
        if id(module) not in inside and _holds_repeated_blocks(module):
            found.append((path, module))
            inside.update(map(id, module.modules()))
    return found


def _keywords(settings: CompileSettings, given: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for `torch.compile`: the given ones, with the `mode` and `dynamic` of `settings`."""
    keywords = {name: value for name, value in given.items() if name != "mode"} | {"dynamic": settings.dynamic}
    if settings.mode == "default":
        return keywords
    if keywords.get("backend", "inductor") != "inductor":
        raise Skipped("Only Inductor has modes.")
    if keywords.get("options"):
        raise Skipped("`torch.compile` takes no mode beside `options`.")
    return keywords | {"mode": settings.mode}


class _SettingsOverride:
    """Compiles with the settings to try.

    `info` tells the engine whether all graphs were compiled with them, and which lists of blocks were.
    """

    def __init__(self, settings: CompileSettings) -> None:
        self._settings = settings
        self._was_bypassed = False
        self.has_blocks = False
        self.info: dict[str, object] = {}

    def compile(self, model: Any, given: dict[str, Any]) -> Any:
        """Stand in for `torch.compile`. What has no repeated blocks, such as a loss, is always compiled whole."""
        keywords = _keywords(self._settings, given)
        if not self._was_bypassed:
            self.info[COMPILED_KEY] = "yes"
        block_lists = []
        if self._settings.blocks:
            block_lists = _block_lists(Workload(model, [()]))
        if not block_lists:
            return torch.compile(model, **keywords)
        self.has_blocks = True
        for path, blocks in block_lists:
            for block in blocks.children():
                block.compile(**keywords)
            self.info[f"{BLOCKS_KEY}{path}"] = "yes"  # the path is in the key, because long values are cut
        return model

    def note_bypass(self) -> None:
        """Note that a graph was compiled with the settings of a `torch.compile` that came before the override."""
        self._was_bypassed = True
        self.info.pop(COMPILED_KEY, None)


def as_requested(undo: ExitStack, case: Case, request: Prepare) -> Case:
    """Return the case to build, and override `torch.compile` until `undo` closes if the request has settings to try."""
    if not isinstance(request, PrepareTuned) or not request.variant.compiled:
        return case
    settings = request.settings
    override = _SettingsOverride(settings)

    def factory(*args: Any, **kwargs: Any) -> Any:
        workload = case.factory(*args, **kwargs)
        if not isinstance(workload, Workload):
            return workload
        if settings.blocks and not override.has_blocks and not _block_lists(workload):
            raise Skipped("The model has no list of repeated blocks.")
        workload.info = ChainMap(override.info, dict(workload.info))
        return workload

    report_earlier_compiles(undo, override.note_bypass)
    override_compile(undo, override.compile)
    return dataclasses.replace(case, factory=factory)
