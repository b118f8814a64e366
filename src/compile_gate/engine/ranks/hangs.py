"""Telling ranks that hang from ranks that are only slow."""

import time
from collections.abc import Sequence

from compile_gate.engine.ranks.watch import RankWatch
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema.protocol import WorkerFailure
from compile_gate.text.wording import capital, name_ranks, quote

_LOOKS = 4  # at the stacks, within the time that a rank may stand still
_IDLE = 0.1  # of a core
# Over gloo a rank that waits sleeps. Ranks that are all busy on one line may be in a long operator on the CPU, or may
# poll for ever, and nothing tells the two apart from outside. They get this many times `hang_timeout`: by default two
# minutes, in which one core multiplies two float32 matrices of 17,000 rows (3,000 took 0.6 s).
_BUSY_PATIENCE = 4
_WRITING_S = 0.2


class HangDetector:
    """Ranks hang if none has moved for long, and none is compiling.

    `waiting_spins`: a rank that waits keeps a core busy, as under NCCL, so its use of the CPU says nothing.
    """

    def __init__(self, watches: Sequence[RankWatch], hang_s: float, *, waiting_spins: bool = True) -> None:
        self._watches, self._hang_s, self._waiting_spins = watches, hang_s, waiting_spins
        self._progress: object = None
        self._stacks: object = None
        self._restart()

    def _restart(self) -> None:
        self._since = self._looked_at = time.monotonic()
        self._cpu_seconds = [watch.cpu_seconds() for watch in self._watches]

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def _has_moved(self, waiting: Sequence[RankWatch]) -> bool:
        for watch in waiting:
            watch.ask_for_stack()
        time.sleep(_WRITING_S)
        before, self._stacks, self._looked_at = self._stacks, [watch.stack() for watch in waiting], time.monotonic()
        return before not in (None, self._stacks) or any(watch.is_compiling() for watch in waiting)

    def _allowed_s(self) -> float:
        """How long the ranks may stand still."""
        used = (watch.cpu_seconds() - before for watch, before in zip(self._watches, self._cpu_seconds, strict=True))
        if self._waiting_spins or min(used) < _IDLE * self.seconds:
            return self._hang_s
        return _BUSY_PATIENCE * self._hang_s

    def is_a_hang(self, waiting: Sequence[int]) -> bool:
        """`waiting` are the ranks that have not replied. It is asked again and again."""
        progress = [(watch.worker.doing, len(watch.journal)) for watch in self._watches]
        if progress != self._progress:
            self._progress, self._stacks = progress, None
            self._restart()
        if time.monotonic() - self._looked_at < self._hang_s / _LOOKS:
            return False
        if self._has_moved([self._watches[rank] for rank in waiting]):
            self._restart()
        return self.seconds >= self._allowed_s()

    def error(self, waiting: Sequence[int]) -> WorkerError:
        """The ranks that have issued the fewest collectives are those that the others wait for."""
        fewest = min(len(self._watches[rank].journal) for rank in waiting)
        behind = [rank for rank in waiting if len(self._watches[rank].journal) == fewest]
        places = (f"rank {rank} at {quote(line)}" for rank in waiting if (line := self._watches[rank].line()))
        message = (
            f"{capital(name_ranks(behind, len(self._watches)))} hung: nothing moved for {self._allowed_s():g} s "
            f"({', '.join(places) or 'outside your code'}). If that is as it should be, raise `hang_timeout`."
        )
        first = self._watches[behind[0]]
        refusal = WorkerFailure(kind="error", message=message, location=first.line(), ranks=tuple(behind))
        return WorkerError(refusal, first.worker.doing, first.worker.log.text())
