"""Hooks on torch's compile caches, which keep stale code out of a build and report why a graph was not cached."""

import functools
import logging
from contextlib import ExitStack

import torch

from compile_gate.torch_compat import entry_points, hooks, logs
from compile_gate.torch_compat.patches import replace, tap

_unique_keys: set[str] = set()  # those under which this build caches graphs that no other build will find


def stop_caching_graphs(undo: ExitStack) -> None:
    """Turn off the graph caches of Inductor and AOTAutograd, until `undo` closes."""

    def switch_off(changes: ExitStack) -> None:
        patch = functools.partial(replace, changes)
        for setting in ("enable_autograd_cache", "enable_remote_autograd_cache"):
            entry_points.force_off(torch._functorch.config, setting, patch)
        for setting in ("fx_graph_cache", "fx_graph_remote_cache"):
            entry_points.force_off(torch._inductor.config, setting, patch)

    hooks.install("caches_off", undo, switch_off)


def ignore_precompiled_frames(undo: ExitStack) -> None:
    """Make `caching_precompile` find no stored frames until `undo` closes, or else turn that setting off."""

    def ignore(changes: ExitStack) -> None:
        entry_points.ignore_precompiled_frames(torch._dynamo, functools.partial(replace, changes))

    def switch_off(changes: ExitStack) -> None:
        entry_points.stop_precompiling(torch._dynamo, functools.partial(replace, changes))

    if not hooks.install("precompiled_frames", undo, ignore):
        hooks.install("caches_off", undo, switch_off)


def extend_keys(undo: ExitStack) -> None:
    """Add the compiler's extensions to the graph caches' keys until `undo` closes, or else turn those caches off."""

    def extend(changes: ExitStack) -> None:
        # This imports all of Inductor, which fails in an ASCII locale, for example. Other backends still run there.
        from compile_gate.torch_compat import cache_keys

        cache_keys.cover_extensions(changes, _unique_keys)
        changes.callback(_unique_keys.clear)

    if not hooks.install("cache_keys", undo, extend):
        stop_caching_graphs(undo)


def skips_graph_cache() -> bool:
    """Whether Inductor's graph cache is off in this process, has refused a graph, or is of no use to other builds."""
    if _unique_keys:
        return True
    with hooks.guard("cache_use"):
        config = torch._inductor.config
        refused = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_bypass"]
        return bool(refused or config.force_disable_caches or not config.fx_graph_cache)
    return False


def watch_bypasses(undo: ExitStack) -> set[str]:
    """Return a set that fills with torch's reasons for not caching a graph.

    A graph that is not cached is compiled in every run, so warm runs give the reasons too.
    """
    reasons: set[str] = set()

    def listen(record: logging.LogRecord) -> None:
        with hooks.guard("cache_bypasses"):
            reason = logs.cache_bypass(record.getMessage())
            if reason is not None:
                reasons.add(reason)

    def tap_loggers(changes: ExitStack) -> None:
        tap(changes, torch._functorch._aot_autograd.autograd_cache.log, listen, logging.INFO)
        tap(changes, torch._inductor.codecache.log, listen, logging.INFO)

    hooks.install("cache_bypasses", undo, tap_loggers)
    return reasons
