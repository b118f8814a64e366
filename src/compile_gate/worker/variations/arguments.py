"""Finds the tensors and numbers among a call's arguments, and makes a new call with some of them edited."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch

from compile_gate.declare import Call
from compile_gate.schema.variations import Edit, Variation
from compile_gate.torch_compat import graph_shapes, tensors
from compile_gate.worker.workload import objects

_MAX_DEPTH = 6
_MAX_ITEMS = 64  # a longer container is data of its own, such as a list of token ids
# The largest base tensor whose length a varied slice imitates. A batch may be a slice of a whole data set.
_MAX_BASE_BYTES = 2**24
_LAYOUTS = ("transpose", "channels_last", "offset")

Change = Callable[[str, Any], Any]  # takes a path and a value, and returns the value to use


def _children(value: Any) -> dict[str, tuple[Any, Any]]:
    """Return the key and the value of each item by its path suffix. Other objects, such as caches, have none."""
    if isinstance(value, (dict, UserDict)):
        return {f"[{objects.safe_repr(key)}]": (key, item) for key, item in value.items()}
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return {f"[{index}]": (index, item) for index, item in enumerate(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, torch.nn.Module)):
        return {f".{name}": (name, item) for name, item in getattr(value, "__dict__", {}).items()}
    return {}


def _with_items(container: Any, changed: dict[Any, Any]) -> Any:
    """Return a copy of a container in which these items are replaced."""
    if isinstance(container, (list, tuple)):
        items = [changed.get(index, item) for index, item in enumerate(container)]
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    duplicate = copy.copy(container)
    if isinstance(duplicate, (dict, UserDict)):
        for key, item in changed.items():
            duplicate[key] = item
    else:
        vars(duplicate).update(changed)
    return duplicate


def _mapped(value: Any, path: str, change: Change, depth: int = 0) -> Any:
    """Return a value with `change` applied to each leaf. A container is copied only if something in it changes."""
    if not objects.is_readable(value):
        return value
    children = _children(value)
    if not children:
        return change(path, value)
    if depth == _MAX_DEPTH or len(children) > _MAX_ITEMS:
        return value
    changed = {}
    for step, (key, item) in children.items():
        new_item = _mapped(item, path + step, change, depth + 1)
        if new_item is not item:
            changed[key] = new_item
    return _with_items(value, changed) if changed else value


def _mapped_call(call: Call, change: Change) -> Call:
    args = [_mapped(value, f"args[{index}]", change) for index, value in enumerate(call.args)]
    kwargs = {name: _mapped(value, f"kwargs[{name!r}]", change) for name, value in call.kwargs.items()}
    return Call(*args, **kwargs)


def is_plain(value: Any) -> bool:
    """Whether a value is an ordinary dense tensor, on which every edit works."""
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    is_float8 = value.is_floating_point() and value.element_size() == 1
    is_wide_unsigned = not value.dtype.is_signed and value.element_size() > 1
    return not (value.is_nested or value.is_quantized or value.is_meta or is_float8 or is_wide_unsigned)


def editable(call: Call) -> dict[str, Any]:
    """Return the plain tensors and the Python numbers among a call's arguments, by path."""
    found = {}

    def note(path: str, value: Any) -> Any:
        if is_plain(value) or type(value) in (int, float):
            found[path] = value
        return value

    _mapped_call(call, note)
    return found


def _resized(tensor: torch.Tensor, edit: Edit, size: int) -> torch.Tensor:
    """Return the tensor with one dimension cut or extended to its length at this size."""
    dim, repeats = edit.dims[0], edit.repeats(size)
    if repeats > 1:
        match edit.operation:
            case "repeat":
                tensor = torch.cat([tensor] * repeats, dim)
            case "repeat_scaled":
                tensor = torch.cat([tensor * (1 - index / (2 * repeats)) for index in range(repeats)], dim)
            case "repeat_interleave":
                tensor = tensor.repeat_interleave(repeats, dim)
            case "count_on":
                tensor = torch.cat([tensor + edit.length * index for index in range(repeats)], dim)
    return tensor.narrow(dim, 0, edit.new_length(size))


def _edited(tensor: torch.Tensor, edit: Edit, size: int) -> torch.Tensor:
    """Return the result of one edit. `checks/shared/variation_code.py` writes the same as Python code."""
    match edit.operation:
        case "roll":
            return tensor.roll((1,) * len(edit.dims), edit.dims)
        case "scale":
            return tensor * edit.number
        case "transpose":
            return tensor.mT.contiguous().mT
        case "channels_last":
            return tensor.contiguous(memory_format=torch.channels_last)
        case "offset":
            return torch.cat([tensor[:1], tensor])[1:]
        case "clamp":
            return tensor.clamp(max=max(edit.new_length(size), 0))
    return _resized(tensor, edit, size)


def _laid_out_like(tensor: torch.Tensor, declared: torch.Tensor) -> torch.Tensor:
    """Return a copy with the declared tensor's strides, which the guards check.

    A tensor of another shape gets dense strides in the same order.
    """
    if tensor.shape != declared.shape:
        order = range(declared.dim()) if declared.is_contiguous() else declared.dim_order()
        empty = torch.empty_permuted(tensor.shape, tuple(order), dtype=declared.dtype, device=declared.device)
        return empty.copy_(tensor)
    laid_out = declared.new_empty_strided(declared.shape, declared.stride())
    # An expanded dimension stores one entry, and torch refuses to write to it more than once.
    stored = tuple(slice(None) if stride else slice(1) for stride in declared.stride())
    laid_out[stored].copy_(tensor[stored])
    return laid_out


def _sliced_like(tensor: torch.Tensor, declared: torch.Tensor) -> torch.Tensor:
    """Return the tensor as a slice of a longer one if the declared tensor is a slice, and otherwise as it is.

    A dynamic graph also guards the base of a view and its storage offset, so it would refuse a tensor without them.
    """
    base = graph_shapes.base_of(declared)
    if base is None or not is_plain(base):
        return tensor
    if tensors.has_static_address(declared):  # a slice may be misaligned, which Inductor would not notice
        return tensor
    if not tensor.dim() or not tensor.is_contiguous() or not declared.stride(0):
        return tensor
    first = int(declared.storage_offset()) // declared.stride(0)
    length = 0
    if base.dim() and base.nbytes <= _MAX_BASE_BYTES and base.shape[1:] == tensor.shape[1:]:
        length = len(base)
    else:
        first = min(first, 2)  # any offset but 0 and 1 is dynamic
    longer = tensor.new_zeros(max(length, first + len(tensor)), *tensor.shape[1:])
    return longer.narrow(0, first, len(tensor)).copy_(tensor)


def _new_tensor(declared: torch.Tensor, edits: list[Edit], variation: Variation) -> torch.Tensor:
    """Return an edited copy that keeps the declared tensor's `requires_grad`, inference mode and attributes."""
    with torch.inference_mode(declared.is_inference()), tensors.unobserved():
        tensor = declared.detach().clone()
        for edit in edits:
            tensor = _edited(tensor, edit, variation.size)
        if edits[0].operation not in _LAYOUTS:
            tensor = _sliced_like(_laid_out_like(tensor, declared), declared)
        tensor.requires_grad_(declared.requires_grad)
    vars(tensor).update(vars(declared))  # such as the marks of `mark_dynamic`
    return tensor


def restore_offsets(call: Call, variation: Variation) -> None:
    """Give a varied call's tensors their storage offset again, which casting them for the reference drops."""
    tensors_by_path = editable(call)
    for edit in variation.edits:
        tensor = tensors_by_path[edit.path]
        if edit.operation == "offset" and not tensor.storage_offset():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = _edited(tensor.data, edit, variation.size)


def varied_call(call: Call, variation: Variation) -> Call:
    """Return the call with the variation's edits, or raise `LookupError` if it lacks one of their arguments."""
    by_path: dict[str, list[Edit]] = {}
    for edit in variation.edits:
        by_path.setdefault(edit.path, []).append(edit)
    declared = editable(call)
    new_tensors = {}  # by the id of the declared one, so that a tensor which is passed twice stays one tensor
    for path, edits in by_path.items():
        if isinstance(declared[path], torch.Tensor) and id(declared[path]) not in new_tensors:
            new_tensors[id(declared[path])] = _new_tensor(declared[path], edits, variation)

    def change(path: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return new_tensors.get(id(value), value)
        return by_path[path][0].number if path in by_path else value

    return _mapped_call(call, change)
