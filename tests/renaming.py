"""Simulates a release of torch that has renamed something: torch keeps working, but the gate no longer finds it.

Commands import this file too, before torch and the gate.
"""

import importlib
import importlib.util
import inspect
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

GATE = str(Path(importlib.util.find_spec("compile_gate").origin).parent)


def refuse_the_gate(name):
    """Raise if the code that asks for an attribute is the gate's."""
    if sys._getframe(2).f_code.co_filename.startswith(GATE):
        raise AttributeError(name)


class HiddenFromTheGate:
    """A class's attribute that all code but the gate's can read."""

    def __init__(self, name, value):
        self.name, self.value = name, value

    def __get__(self, instance, owner):
        refuse_the_gate(self.name)
        if hasattr(type(self.value), "__get__"):
            return self.value.__get__(instance, owner)
        return self.value


def hide_in_class(undo, owner, name):
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, HiddenFromTheGate(name, inspect.getattr_static(owner, name)))


def hide_in_object(undo, owner, name):
    kind = type(owner)

    def get(self, asked):
        if asked == name:
            refuse_the_gate(name)
        return kind.__getattribute__(self, asked)

    def get_otherwise(self, asked):
        if asked == name:
            refuse_the_gate(name)
        return kind.__getattr__(self, asked)

    methods = {"__getattribute__": get, "__slots__": ()}
    if hasattr(kind, "__getattr__"):
        methods["__getattr__"] = get_otherwise
    set_class = vars(object)["__class__"].__set__  # torch's configs refuse an ordinary assignment
    set_class(owner, type(kind.__name__, (kind,), methods))
    undo.callback(set_class, owner, kind)


def hide(undo, target):
    """Hide a target of the table of hooks from the gate, until `undo` closes."""
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    owner = importlib.import_module(module)
    for parent in parents:
        owner = getattr(owner, parent)
    if isinstance(owner, type):
        hide_in_class(undo, owner, name)
    else:
        hide_in_object(undo, owner, name)


@contextmanager
def renamed(target):
    with ExitStack() as undo:
        hide(undo, target)
        yield
