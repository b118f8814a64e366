"""The collectives of a steady-state pass: how many of each kind run at each line, and their bytes."""

from collections import Counter

from compile_gate.schema.measurement import Collectives
from compile_gate.torch_compat import frames, process_groups
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import SEED


def read(replay: Replay) -> Collectives:
    """Run one pass, and return the count and bytes of its collectives per call."""
    driver, calls = replay.driver, len(replay.driver.calls)
    counts: Counter[tuple[str, frames.Frame | None]] = Counter()
    sizes: Counter[str] = Counter()

    def count(collective: process_groups.Collective, line: frames.Frame | None) -> None:
        counts[collective.kind, line] += 1
        sizes[collective.kind] += collective.size_bytes

    for index in driver.one_pass(SEED):
        with replay.observers.collectives.listening(count):
            driver.invoke(index)
    return Collectives(
        events=tuple(
            frames.event_at(line, kind, count=round(times / calls, 3)) for (kind, line), times in counts.items()
        ),
        size_bytes={kind: round(size / calls, 1) for kind, size in sorted(sizes.items())},
    )
