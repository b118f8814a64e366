"""A profile function on every thread: those that start, those that wait in a pool, and autograd's own."""

import concurrent.futures.thread
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from compile_gate.torch_compat import dynamo
from compile_gate.torch_compat.patches import replace

# Before Python 3.12 a running thread must set its profile function itself, which it does when it next comes by here.
_ENTRIES = (
    (concurrent.futures.thread._WorkItem, "run"),
    (threading.Condition, "wait"),
    (torch.autograd.function.BackwardCFunction, "apply"),
)
REACHES_RUNNING_THREADS = hasattr(threading, "setprofile_all_threads")


def _setting(hook: Any, entry: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(entry)
    def enter(*args: Any, **kwargs: Any) -> Any:
        sys.setprofile(hook)
        return entry(*args, **kwargs)

    dynamo.never_compile(enter)
    return enter


@contextmanager
def profiled(hook: Callable[..., None]) -> Iterator[None]:
    """Another thread may keep the hook afterwards, so the hook must be able to fall silent."""
    dynamo.never_compile(hook)
    set_for_threads = getattr(threading, "setprofile_all_threads", threading.setprofile)
    with ExitStack() as undo:
        for owner, name in () if REACHES_RUNNING_THREADS else _ENTRIES:
            replace(undo, owner, name, _setting(hook, getattr(owner, name)))
        for set_hook in (set_for_threads, sys.setprofile):
            undo.callback(set_hook, None)
            set_hook(hook)
        yield
