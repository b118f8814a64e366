"""How often a call meets each graph break: as often as it enters the code that Dynamo made to stop there."""

import cProfile
import dataclasses
from collections import Counter

from compile_gate.schema.measurement import Event
from compile_gate.worker import ranks
from compile_gate.worker.observers import breaks
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import SEED


def read(replay: Replay) -> tuple[Event, ...] | None:
    if not ranks.on_any(bool(sites := breaks.sites(replay.observers))):
        return None
    driver, profiler = replay.driver, cProfile.Profile(subcalls=False, builtins=False)
    for index in driver.one_pass(SEED):
        with profiler:
            driver.invoke(index)
    entered = {id(entry.code): entry.callcount for entry in profiler.getstats()}
    events = []
    for event, compiles in sites:
        # A break inside a call also stops each function around it, so the function that is entered most often counts.
        by_function: Counter[int] = Counter()
        for original, running in {(id(each.original), id(each.running)) for each in compiles}:
            by_function[original] += entered.get(running, 0)
        events.append(
            dataclasses.replace(event, per_call=round(max(by_function.values(), default=0) / len(driver.calls), 3))
        )
    return tuple(events)
