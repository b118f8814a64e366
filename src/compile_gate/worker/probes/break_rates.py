"""How often a call hits each graph break, counted as entries into the code that Dynamo generated up to the break."""

import cProfile
import dataclasses
from collections import Counter

from compile_gate.schema.measurement import Event
from compile_gate.worker import ranks
from compile_gate.worker.observers import breaks
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import SEED


def read(replay: Replay) -> tuple[Event, ...] | None:
    """Return the graph breaks with their rates per call, or None if no rank has any."""
    sites = breaks.sites(replay.observers)
    if not ranks.on_any(bool(sites)):
        return None
    driver = replay.driver
    profiler = cProfile.Profile(subcalls=False, builtins=False)
    for index in driver.one_pass(SEED):
        with profiler:
            driver.invoke(index)
    entered = {id(entry.code): entry.callcount for entry in profiler.getstats()}
    events = []
    for event, compiles in sites:
        # A break inside a call also stops each function around it, so use the function that is entered most often.
        by_function: Counter[int] = Counter()
        for original, running in {(id(frame.original), id(frame.running)) for frame in compiles}:
            by_function[original] += entered.get(running, 0)
        per_call = max(by_function.values(), default=0) / len(driver.calls)
        events.append(dataclasses.replace(event, per_call=round(per_call, 3)))
    return tuple(events)
