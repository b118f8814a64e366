"""Inspects the user's objects without relying on their own methods, which may raise or have side effects."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from compile_gate.system import debug_log

_DICTS = (OrderedDict, dict)  # an `OrderedDict` keeps an order of its own
_SEQUENCES = (list, tuple, deque, set, frozenset)


def is_readable(value: Any) -> bool:
    """Whether a value's class and attributes can be read. A dead proxy or a lazy object may raise for either."""
    try:
        attributes = getattr(value, "__dict__", {})
        return isinstance(value.__class__, type) and isinstance(attributes, (dict, MappingProxyType))
    except Exception:
        debug_log.note_error("reading an object's attributes")
        return False


def _built_in_type(container: Any) -> Any:
    return next(kind for kind in (*_DICTS, *_SEQUENCES) if issubclass(type(container), kind))


def length(container: Any) -> int:
    """Return how many items a container stores, whatever its own `__len__` says."""
    return int(_built_in_type(container).__len__(container))


def items(container: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each item that a container stores with its key or index, whatever its own `__iter__` does."""
    kind = _built_in_type(container)
    if kind in _DICTS:
        yield from kind.items(container)
    else:
        yield from enumerate(kind.__iter__(container))


def safe_repr(value: Any) -> str:
    try:
        return repr(value)
    except Exception:
        debug_log.note_error("calling repr")
        return type(value).__name__
