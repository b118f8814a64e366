"""Keeps the arguments of a region's first calls, so that its replay sees more than one batch of the script's data."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from compile_gate.declare import Call, Workload
from compile_gate.schema.commands import RegionToReplay
from compile_gate.torch_compat.compiled_calls import CompiledCall
from compile_gate.worker.workload import trees
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

# Calls are kept only if the weights and inputs are smaller than this. Each kept call makes every pass of the replay
# longer, and for a larger region the passes are most of a check's time.
_MAX_BYTES = 2**28


def _is_data(value: Any) -> bool:
    """Whether a value is only dense tensors and constants. Any other object, such as a cache, may hold state."""
    if type(value) is dict:
        return all(map(_is_data, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not (value.is_nested or value.is_quantized)
    return isinstance(value, (*trees.NUMBERS, *trees.WORDS))


def _span_of(tensor: torch.Tensor) -> int:
    """Return the number of elements of storage from a tensor's first element to its last."""
    if not tensor.numel():
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _can_be_kept(call: CompiledCall) -> bool:
    """Whether a call is small, and takes nothing but data."""
    arguments = (call.args, call.kwargs)
    if not _is_data(arguments):
        return False
    inputs = [tensor for _, tensor in trees.tensors(arguments)]
    weights = WorkloadTensors(Workload(call.target, [Call()])).weights().values()
    input_bytes = sum(_span_of(tensor) * tensor.element_size() for tensor in inputs)
    weight_bytes = sum(tensor.numel() * tensor.element_size() for tensor in weights)
    return bool(inputs) and input_bytes + weight_bytes <= _MAX_BYTES


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that passes the same guards. `clone` would close the gaps of a slice, and change its strides."""
    storage = tensor.detach().as_strided([_span_of(tensor)], [1]).clone()
    copy = storage.as_strided(tensor.shape, tensor.stride()).detach()
    vars(copy).update(vars(tensor))  # such as the marks of `mark_dynamic`
    return copy.requires_grad_(tensor.requires_grad)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Return plain data in new containers, with `function` applied to each of its tensors."""
    if type(value) is dict:
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _signature(call: CompiledCall) -> list[tuple[object, ...]]:
    """Return the place, shape and dtype of each tensor among a call's arguments."""
    return [(path, tensor.shape, tensor.dtype) for path, tensor in trees.tensors((call.args, call.kwargs))]


def _random_state() -> bytes:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return b"".join(state.numpy().tobytes() for state in states)


class _KeptCall:
    """A copy of one call's arguments, as they were before the call."""

    def __init__(self, call: CompiledCall) -> None:
        self.signature = _signature(call)
        originals = {id(tensor): tensor for _, tensor in trees.tensors((call.args, call.kwargs))}
        copies = {key: _copy_of(tensor) for key, tensor in originals.items()}
        self._arguments = _map_tensors(lambda tensor: copies[id(tensor)], (call.args, call.kwargs))
        self._originals = {id(copies[key]): weakref.ref(tensor) for key, tensor in originals.items()}

    def as_call(self, shared: set[int]) -> Call:
        """Return the call, with the script's own tensor in place of a copy if its id is in `shared`."""

        def choose(copy: torch.Tensor) -> torch.Tensor:
            original = self._originals[id(copy)]()
            return original if original is not None and id(original) in shared else copy

        args, kwargs = _map_tensors(choose, self._arguments)
        return Call(*args, **kwargs)


class EarlierCalls:
    """Decides at which of a region's listed calls the script pauses, and keeps the calls before that one."""

    def __init__(self, region: RegionToReplay) -> None:
        self._numbers = [region.call, *region.later_calls]
        self._kept: list[_KeptCall] = []
        self._random_state: bytes | None = None  # while a kept call runs, the RNG state from before it

    def should_pause(self, number: int, call: CompiledCall) -> bool:
        """Whether to pause at this call: it is the last listed one, or the first that cannot be kept.

        For any other listed call, this keeps a copy of the arguments.
        """
        if number not in self._numbers:
            return False
        if number != self._numbers[-1] and _can_be_kept(call):
            self._numbers.remove(number)
            self._kept.append(_KeptCall(call))
            self._random_state = _random_state()
            return False
        self._numbers.clear()
        return True

    def end_call(self) -> None:
        """Drop the kept calls if this one drew random numbers, and pause at the next.

        Checking random outputs takes dozens of passes, and further calls would make each several times as long.
        """
        before = self._random_state
        self._random_state = None
        if before is not None and before != _random_state():
            self._kept.clear()
            del self._numbers[1:]

    def take(self, call: CompiledCall) -> list[Call]:
        """Return the kept calls that have the shapes of the paused `call`, and so cost the same.

        A tensor that the paused call also gets may be state, such as a KV cache. So all calls get the script's own
        tensor, and not a copy.
        """
        kept = self._kept
        self._kept = []
        if not kept:
            return []
        signature = _signature(call)
        shared = {id(tensor) for _, tensor in trees.tensors((call.args, call.kwargs))}
        return [earlier.as_call(shared) for earlier in kept if earlier.signature == signature]
