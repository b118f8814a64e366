"""The input of every probe, and the error that a probe raises when it cannot measure."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from compile_gate.schema.measurement import Outputs
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.probes import profiled_pass
from compile_gate.worker.probes.profiled_pass import ProfiledPass
from compile_gate.worker.workload.driver import Driver


class BlindError(Exception):
    """A probe cannot measure here, for a known reason.

    `fix` says what the user can do about it. `users_code` means that a function supplied by the user is at fault.
    """

    def __init__(self, reason: str, *, fix: str = "", users_code: bool = False) -> None:
        super().__init__(reason)
        self.fix, self.users_code = fix, users_code


@dataclass
class Replay:
    """A settled build whose calls a probe can replay.

    `outputs` holds the outputs of its last seeded pass, if a metric reads them.
    """

    driver: Driver
    observers: Observers
    outputs: list[Any]
    trace_file: str | None = None
    sketched: Callable[[], Outputs] | None = None  # returns the sketch of the first pass's outputs, if one was made
    runs_in_torch: bool = True  # false if the model runs in another runtime
    _profiled: ProfiledPass | Exception | None = field(default=None, init=False)

    def profiled(self) -> ProfiledPass:
        """Return the profiled pass. It runs only once, and all probes share its result or its exception."""
        if self._profiled is None:
            try:
                self._profiled = profiled_pass.record(self.driver, self.observers, self.trace_file)
            except Exception as error:
                self._profiled = error
        if isinstance(self._profiled, Exception):
            raise self._profiled
        return self._profiled

    @property
    def graph_runs(self) -> list[int]:
        """The number of graphs that the profiled pass ran, as a list that is empty if there was no such pass."""
        if not isinstance(self._profiled, ProfiledPass):
            return []
        return [self._profiled.dynamo_runs or self._profiled.replays]
