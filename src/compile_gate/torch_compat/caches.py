"""Hooks on torch's compile caches, which keep stale code out of a build and report why a graph was not cached."""

import functools
import importlib
import logging
import re
from contextlib import ExitStack

from compile_gate.system import debug_log
from compile_gate.torch_compat import dynamo, entry_points
from compile_gate.torch_compat.patches import replace, tap

_LOGGERS = ("torch._functorch._aot_autograd.autograd_cache", "torch._inductor.codecache")
_BYPASS = re.compile(r"Bypassing (?:autograd cache due to:|FX Graph Cache because) ")
_CACHE_DISABLED = "cache is not enabled"  # a setting or the gate turned the cache off; the graph is not the cause


def ignore_precompiled_frames(undo: ExitStack) -> None:
    """Make `caching_precompile` find no stored frames, until `undo` closes."""
    package = importlib.import_module(entry_points.PRECOMPILE)
    entry_points.ignore_precompiled_frames(package, functools.partial(replace, undo))


def extend_keys(undo: ExitStack) -> None:
    """Add the compiler's extensions to the graph caches' keys until `undo` closes, or else turn those caches off."""
    try:
        from compile_gate.torch_compat import cache_keys
    except Exception:  # Inductor does not import in an ASCII locale, for example, but other backends still run
        debug_log.note_error("importing Inductor")
        dynamo.stop_caching_graphs(undo)
    else:
        cache_keys.cover_extensions(undo)


def watch_bypasses(undo: ExitStack) -> set[str]:
    """Return a set that fills with torch's reasons for not caching a graph.

    A graph that is not cached is compiled in every run, so warm runs give the reasons too.
    """
    reasons: set[str] = set()

    def listen(record: logging.LogRecord) -> None:
        if _BYPASS.match(str(record.msg)) and isinstance(record.args, tuple) and record.args:
            reason = " ".join(re.sub(r" at 0x[0-9a-f]+| from '[^']*'", "", str(record.args[0])).split())
            if _CACHE_DISABLED not in reason:
                reasons.add(reason[:200])

    for name in _LOGGERS:
        tap(undo, logging.getLogger(name), listen, logging.INFO)
    return reasons
