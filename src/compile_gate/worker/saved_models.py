"""Loads the model that a builder has saved, and notes its figures for the observers and probes."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from compile_gate.declare import Call
from compile_gate.plugins import BuildContext, BuiltModel, ExportError, RuntimeFallback
from compile_gate.schema.measurement import Event
from compile_gate.schema.variants import Builder, Trait
from compile_gate.system import pauses
from compile_gate.torch_compat import frames, packages
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.observers.saved_model import SavedModel

_LOADS = 3  # only the fastest load is reported, since other cases compile at the same time


def _require_that_calls_fit(check_call: Callable[[Call], None], calls: Sequence[Call]) -> None:
    for number, call in enumerate(calls, 1):
        try:
            check_call(call)
        except (ValueError, RuntimeError) as error:
            raise ExportError from ValueError(f"call {number} does not fit the exported program: {error}")


def _fallback_events(fallbacks: Sequence[RuntimeFallback]) -> tuple[Event, ...]:
    """Return an event for each operator and line, whose kind says where the operator runs."""
    events = (frames.event(list(node.stack), str(node.runs_on), operation=str(node.operator)) for node in fallbacks)
    return tuple(dataclasses.replace(event, count=count) for event, count in Counter(events).items())


def _timed_load(built: BuiltModel) -> tuple[Callable[..., Any], float]:
    """Return the loaded model, and the seconds that its quickest load took."""
    times_s = []
    for _ in range(_LOADS):
        function = None  # one copy of the weights at a time
        began = pauses.clock()
        function = built.load()
        times_s.append(pauses.clock() - began)
    assert function is not None, "`load` returns the model's function"
    return function, min(times_s)


def load(
    built: BuiltModel, builder: Builder, context: BuildContext, calls: Sequence[Call], observers: Observers
) -> Callable[..., Any]:
    """Return the function of a saved model. Raise `ExportError` if it does not accept all of the `calls`."""
    if context.earlier_folder:
        return built.load()
    check_call, graph_run = built.check_call, None
    if built.program:
        check_call = check_call or partial(packages.check_fit, built.program, context.example)
        graph_run = packages.graph_runs_of(built.program, context.example)
        inductor_settings = {}
        if Trait.TORCH_KERNELS in builder.traits:
            inductor_settings = packages.settings_for(context.settings)
        observers.dynamo.note_exported(built.program.graph_module, inductor_settings)
    if check_call:
        _require_that_calls_fit(check_call, calls)
    function, load_s = _timed_load(built)
    nodes = None
    if built.nodes is not None:
        nodes = {str(name): float(count) for name, count in built.nodes.items()}
    observers.saved_model = SavedModel(
        size_bytes=sum(Path(file).stat().st_size for file in built.files) or None,
        load_s=load_s,
        nodes=nodes,
        fallbacks=_fallback_events(built.fallbacks),
        check_call=check_call,
        graph_run=graph_run,
    )
    return function
