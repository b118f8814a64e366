"""What a probe is given, and how it says that it cannot see."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from compile_gate.schema.measurement import Outputs
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.probes import profiled_pass
from compile_gate.worker.probes.profiled_pass import ProfiledPass
from compile_gate.worker.workload.driver import Driver


class BlindError(Exception):
    """A probe cannot measure here, and knows why. `users_code`: a function that the user gave it is at fault."""

    def __init__(self, reason: str, *, fix: str = "", users_code: bool = False) -> None:
        super().__init__(reason)
        self.fix, self.users_code = fix, users_code


@dataclass
class Replay:
    """A build that has settled. `outputs` are those of its last seeded pass, if a metric reads them."""

    driver: Driver
    observers: Observers
    outputs: list[Any]
    trace_file: str | None = None
    sketched: Callable[[], Outputs] | None = None  # gives the sketch of its first pass's outputs, if one was made
    _profiled: ProfiledPass | Exception | None = field(default=None, init=False)

    def profiled(self) -> ProfiledPass:
        """One pass under the profiler, which is made once for all the probes that read it."""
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
        """How many graphs the profiled pass ran, if there was one."""
        seen = self._profiled
        return [seen.dynamo_runs or seen.replays] if isinstance(seen, ProfiledPass) else []
