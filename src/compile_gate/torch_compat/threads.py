"""A way to set a profile function on every thread: new ones, those that wait in a pool, and autograd's own."""

import concurrent.futures.thread
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from compile_gate.torch_compat import dynamo, hooks
from compile_gate.torch_compat.patches import replace

REACHES_RUNNING_THREADS = hasattr(threading, "setprofile_all_threads")


def _wrap_with_setprofile(hook: Any, entry: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `entry` so that it first sets `hook` as the calling thread's profile function."""

    @functools.wraps(entry)
    def enter(*args: Any, **kwargs: Any) -> Any:
        sys.setprofile(hook)
        return entry(*args, **kwargs)

    dynamo.never_compile(enter)
    return enter


def _reach_running_threads(undo: ExitStack, hook: Any) -> None:
    """Make each running thread set its own profile function, when it next takes a task, waits or runs a backward.

    Before Python 3.12 no other thread can set it.
    """
    entry_points = (
        (concurrent.futures.thread._WorkItem, "run"),
        (threading.Condition, "wait"),
        (torch.autograd.function.BackwardCFunction, "apply"),
    )
    for owner, name in entry_points:
        replace(undo, owner, name, _wrap_with_setprofile(hook, getattr(owner, name)))


@contextmanager
def profiled(hook: Callable[..., None]) -> Iterator[None]:
    """Set `hook` as the profile function of every thread, within the block.

    Another thread may keep the hook afterwards, so the hook needs its own way to be switched off.
    """
    hooks.require("thread_profiles")
    dynamo.never_compile(hook)
    set_for_threads = getattr(threading, "setprofile_all_threads", threading.setprofile)
    with ExitStack() as undo:
        if not REACHES_RUNNING_THREADS:
            _reach_running_threads(undo, hook)
        for set_hook in (set_for_threads, sys.setprofile):
            undo.callback(set_hook, None)
            set_hook(hook)
        yield
