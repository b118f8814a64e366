"""Why torch's compile caches refuse a graph, and keeping Dynamo from loading whole frames from them."""

import functools
import importlib
import logging
import re
from contextlib import ExitStack

from compile_gate.torch_compat import entry_points
from compile_gate.torch_compat.patches import replace, tap

_LOGGERS = ("torch._functorch._aot_autograd.autograd_cache", "torch._inductor.codecache")
_BYPASS = re.compile(r"Bypassing (?:autograd cache due to:|FX Graph Cache because) ")
_SWITCHED_OFF = "cache is not enabled"  # by a setting, or by the gate itself, and so not the graph's fault


def ignore_precompiled_frames(undo: ExitStack) -> None:
    package = importlib.import_module(entry_points.PRECOMPILE)
    entry_points.ignore_precompiled_frames(package, functools.partial(replace, undo))


def watch_bypasses(undo: ExitStack) -> set[str]:
    """A set that fills with torch's reasons. A graph that is not cached is compiled, so warm runs give them too."""
    reasons: set[str] = set()

    def listen(record: logging.LogRecord) -> None:
        if _BYPASS.match(str(record.msg)) and isinstance(record.args, tuple) and record.args:
            reason = " ".join(re.sub(r" at 0x[0-9a-f]+| from '[^']*'", "", str(record.args[0])).split())
            if _SWITCHED_OFF not in reason:
                reasons.add(reason[:200])

    for name in _LOGGERS:
        tap(undo, logging.getLogger(name), listen, logging.INFO)
    return reasons
