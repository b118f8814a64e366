"""Makes and undoes the changes that a variation asks of a workload's models, and of the modes that its calls run in."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from compile_gate.declare import Workload
from compile_gate.schema.variations import CHANGES_WEIGHTS, Variation
from compile_gate.system import debug_log
from compile_gate.worker.variations import arguments
from compile_gate.worker.workload.driver import Driver
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

# Each changed parameter is first copied, so that it can be restored exactly. This limits the copies' total size.
_MAX_CHANGED_BYTES = 2**28
# Buffers up to this size are restored after `train()`, which may update them, as it does a batch norm's mean.
_MAX_STATISTICS_BYTES = 2**20


def plain_parameters(workload_tensors: WorkloadTensors) -> dict[str, torch.Tensor]:
    """Return the dense floating-point parameters by name. Quantized and sharded ones are left out."""
    return {
        name: tensor
        for name, tensor in workload_tensors.weights().items()
        if type(tensor) is nn.Parameter
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and tensor.element_size() > 1
        and not (tensor.is_meta or tensor.is_inference() or 0 in tensor.stride())
    }


def parameters_to_change(workload_tensors: WorkloadTensors) -> Iterator[str]:
    """Yield the names of the plain parameters, leaving out those whose copies would exceed `_MAX_CHANGED_BYTES`."""
    room_bytes = _MAX_CHANGED_BYTES
    for name, parameter in plain_parameters(workload_tensors).items():
        if parameter.nbytes <= room_bytes:
            room_bytes -= parameter.nbytes
            yield name


def _load(workload_tensors: WorkloadTensors, values: dict[int, torch.Tensor]) -> None:
    """Load these values, given by the id of their parameter, through each model's `load_state_dict`."""
    for model in workload_tensors.models().values():
        state = {name: values[id(parameter)] for name, parameter in model.named_parameters() if id(parameter) in values}
        if state:
            model.load_state_dict(state, strict=False)


def _load_again(
    workload_tensors: WorkloadTensors, saved: dict[int, torch.Tensor], loaded: dict[int, torch.Tensor]
) -> None:
    """Load the original values, so that the models' hooks compute again whatever they derive from the weights.

    They are handed over in the tensors that were `loaded` before, since a hook may keep or change what it is given.
    A model that refused the changed values refuses these too. That error must not hide the first one.
    """
    with debug_log.ignoring_errors("loading the original weights again"):
        _load(workload_tensors, {key: loaded[key].copy_(value) for key, value in saved.items()})


def _change_weights(undo: ExitStack, driver: Driver, variation: Variation) -> None:
    """Halve the variation's parameters in place, or load rolled values into them, until `undo` closes."""
    workload_tensors = driver.workload_tensors
    by_name = plain_parameters(workload_tensors)
    parameters = [by_name[name] for name in variation.parameters]
    saved = {id(parameter): driver.restorer.copy_to_read(parameter) for parameter in parameters}

    def copy_back() -> None:
        for parameter in parameters:
            parameter.detach().copy_(saved[id(parameter)])

    undo.callback(torch.clear_autocast_cache)
    undo.callback(copy_back)
    if variation.kind == "weights":
        for parameter in parameters:
            parameter.detach().mul_(0.5)
    else:
        rolled = {key: value.roll(1) for key, value in saved.items()}
        undo.callback(_load_again, workload_tensors, saved, rolled)
        _load(workload_tensors, rolled)
    torch.clear_autocast_cache()


def _put_back(buffer: torch.Tensor, saved: torch.Tensor) -> None:
    if buffer.shape == saved.shape and not torch.equal(buffer, saved):
        with torch.inference_mode():  # the one mode in which every kind of tensor may be written
            buffer.copy_(saved)


def _set_training(undo: ExitStack, workload_tensors: WorkloadTensors, training: bool) -> None:
    """Call `train(training)` on each model. When `undo` closes, each submodule gets its own mode back."""
    for module in workload_tensors.modules():
        undo.callback(setattr, module, "training", module.training)
        for buffer in module.buffers(recurse=False) if training else ():
            if arguments.is_plain(buffer) and buffer.nbytes <= _MAX_STATISTICS_BYTES:
                undo.callback(_put_back, buffer, buffer.detach().clone())
    for model in workload_tensors.models().values():
        undo.callback(model.train, model.training)
        model.train(training)


def change_models(undo: ExitStack, driver: Driver, variation: Variation) -> None:
    """Change the models' weights or their mode as the variation says, until `undo` closes."""
    if variation.kind in CHANGES_WEIGHTS:
        _change_weights(undo, driver, variation)
    elif variation.kind in ("train", "eval"):
        _set_training(undo, driver.workload_tensors, variation.kind == "train")


@contextmanager
def _varied_context(workload: Workload, variation: Variation, device: torch.device) -> Iterator[None]:
    """Enter the variation's autocast or inference mode, and inside it the workload's own context."""
    with ExitStack() as stack:
        if variation.kind == "autocast":
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        else:
            stack.enter_context(torch.inference_mode())
        if workload.context:
            stack.enter_context(workload.context())
        yield


def in_other_mode(workload: Workload, variation: Variation, device: torch.device) -> Workload:
    """Return the workload with the variation's grad mode, autocast or inference mode."""
    if variation.kind in ("grad", "no_grad", "inference_mode"):
        workload = dataclasses.replace(workload, grad=variation.kind == "grad")
    if variation.kind in ("autocast", "inference_mode"):
        workload = dataclasses.replace(workload, context=partial(_varied_context, workload, variation, device))
    return workload
