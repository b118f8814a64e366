"""Tells ranks that hang from ranks that are only slow."""

import time
from collections.abc import Sequence

from compile_gate.engine.ranks.watch import RankWatch
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema.protocol import WorkerFailure
from compile_gate.text.wording import capital, name_ranks, quote

_STACK_READS = 4  # how often the stacks are read within `hang_timeout`
_IDLE_CORE_SHARE = 0.1  # a rank that uses less than this share of a core is idle
# Under gloo, a waiting rank sleeps. Ranks that are all busy on one line may be in a long CPU operator, or may be
# polling forever, and the two look the same from outside. So they get this many times `hang_timeout`. By default that
# is two minutes, in which one core multiplies two float32 matrices of 17,000 rows (3,000 rows took 0.6 s).
_BUSY_TIMEOUT_FACTOR = 4
_STACK_WRITE_S = 0.2  # how long a rank is given to write its stack


class HangDetector:
    """Detects a hang: no rank has made progress for a long time, and none is compiling.

    `waiting_spins` means that a waiting rank keeps a core busy, as under NCCL, so its CPU use says nothing.
    """

    def __init__(self, watches: Sequence[RankWatch], hang_s: float, *, waiting_spins: bool = True) -> None:
        self._watches = watches
        self._hang_s = hang_s
        self._waiting_spins = waiting_spins
        self._progress: object = None
        self._stacks: object = None
        self._waited_s = [0.0] * len(watches)
        self._paused_s = 0.0
        self._restart()

    def _now(self) -> float:
        """Return the time by a clock that stands still while the gate has a rank paused."""
        before, self._waited_s = self._waited_s, [watch.worker.waited_s for watch in self._watches]
        self._paused_s += max(now - earlier for now, earlier in zip(self._waited_s, before, strict=True))
        return time.monotonic() - self._paused_s

    def _restart(self) -> None:
        self._since = self._looked_at = self._now()
        self._cpu_seconds = [watch.cpu_seconds() for watch in self._watches]

    @property
    def seconds(self) -> float:
        """The time since a rank last made progress."""
        return self._now() - self._since

    def _has_moved(self, waiting: Sequence[RankWatch]) -> bool:
        """Whether the stack of a waiting rank changed since it was last read, or one of them is compiling."""
        for watch in waiting:
            watch.ask_for_stack()
        time.sleep(_STACK_WRITE_S)
        before = self._stacks
        self._stacks = [watch.stack() for watch in waiting]
        self._looked_at = self._now()
        return before not in (None, self._stacks) or any(watch.is_compiling() for watch in waiting)

    def _allowed_s(self) -> float:
        """Return how many seconds the ranks may go without progress."""
        used = (watch.cpu_seconds() - before for watch, before in zip(self._watches, self._cpu_seconds, strict=True))
        if self._waiting_spins or min(used) < _IDLE_CORE_SHARE * self.seconds:
            return self._hang_s
        return _BUSY_TIMEOUT_FACTOR * self._hang_s

    def is_a_hang(self, waiting: Sequence[int]) -> bool:
        """Whether the ranks hang.

        Call this repeatedly. `waiting` lists the ranks that have not replied.
        """
        progress = [(watch.worker.doing, len(watch.journal)) for watch in self._watches]
        if progress != self._progress:
            self._progress = progress
            self._stacks = None
            self._restart()
        if self._now() - self._looked_at < self._hang_s / _STACK_READS:
            return False
        if self._has_moved([self._watches[rank] for rank in waiting]):
            self._restart()
        return self.seconds >= self._allowed_s()

    def error(self, waiting: Sequence[int]) -> WorkerError:
        """Return the error for a hang.

        It blames the ranks that have issued the fewest collectives, because the others are waiting for those.
        """
        fewest = min(len(self._watches[rank].journal) for rank in waiting)
        behind = [rank for rank in waiting if len(self._watches[rank].journal) == fewest]
        places = []
        for rank in waiting:
            line = self._watches[rank].line()
            if line:
                places.append(f"rank {rank} at {quote(line)}")
        message = (
            f"{capital(name_ranks(behind, len(self._watches)))} hung: nothing moved for {self._allowed_s():g} s "
            f"({', '.join(places) or 'outside your code'}). If that is as it should be, raise `hang_timeout`."
        )
        first = self._watches[behind[0]]
        worker_failure = WorkerFailure(kind="error", message=message, location=first.line(), ranks=tuple(behind))
        return WorkerError(worker_failure, first.worker.doing, first.worker.log.text())
