"""Reads from the conditions of failed guards which inputs changed. This needs no torch."""

import re
from collections.abc import Iterable, Iterator

from compile_gate.schema.measurement import ChangedInput

_NAME = r"[A-Za-z_]\w*(?:\.\w+|\[[^\]]*\])*"
_TENSOR = re.compile(r"tensor '(.+)' (?:size mismatch at index (\d+)|\w+ )")
_SIZE = re.compile(rf"({_NAME})\.size\(\)\[(\d+)\]")
_VALUE = re.compile(rf"(?:___as_tensor\()?({_NAME})(?:\)\.item\(\))? (?:==|is) (?!')")  # but no text
_GLOBAL_STATE = "GLOBAL_STATE changed:"


def _inputs_of(condition: str) -> Iterator[ChangedInput]:
    if condition.startswith(_GLOBAL_STATE):
        for name in condition.removeprefix(_GLOBAL_STATE).split():
            yield ChangedInput(name=name)
        return
    tensor = _TENSOR.match(condition)
    if tensor:
        yield ChangedInput(name=tensor[1], dimension=int(tensor[2]) if tensor[2] else None)
        return
    for name, dimension in _SIZE.findall(condition):
        yield ChangedInput(name=name, dimension=int(dimension))
    value = _VALUE.match(condition)
    if value:
        yield ChangedInput(name=value[1])


def changed_inputs(conditions: Iterable[str]) -> tuple[ChangedInput, ...]:
    """Return the inputs and the global settings that these conditions are about, each once."""
    return tuple(dict.fromkeys(changed for condition in conditions for changed in _inputs_of(condition)))
