"""Says how many cases of a run are done, and roughly how long is left."""

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping

from compile_gate.engine import durations
from compile_gate.text.wording import plural


class Countdown:
    """Tracks the progress of a run in which `parallel` cases run at once.

    `known_s` has the duration of each case whose baseline stores one.
    """

    def __init__(
        self,
        ids: Collection[str],
        known_s: Mapping[str, float],
        parallel: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._expected_s = durations.for_all(known_s, ids)
        self._has_stored_durations = bool(known_s)
        self._parallel = parallel
        self._clock = clock
        self._lock = threading.Lock()
        self._began: dict[str, float] = {}
        self._took_s: dict[str, float] = {}

    def start(self, case_id: str) -> None:
        with self._lock:
            self._began[case_id] = self._clock()

    def finish(self, case_id: str) -> None:
        with self._lock:
            self._took_s[case_id] = self._clock() - self._began[case_id]

    def _seconds_left(self) -> float:
        """Return an estimate of the time left, or 0 if there is none.

        The stored durations are scaled by how long the finished cases really took, since cold caches slow all cases.
        """
        pace = 1.0
        if self._took_s:
            expected_s = sum(self._expected_s[case_id] for case_id in self._took_s)
            pace = sum(self._took_s.values()) / expected_s
        elif not self._has_stored_durations:
            return 0.0
        now = self._clock()
        left = [0.0]
        for case_id in self._expected_s.keys() - self._took_s.keys():
            spent_s = now - self._began.get(case_id, now)
            left.append(max(0.0, pace * self._expected_s[case_id] - spent_s))
        longest_case_s = max(left)
        return max(longest_case_s, sum(left) / self._parallel)

    def describe(self) -> str:
        """Return a line such as "3 of 12 cases done, about 2 min left"."""
        with self._lock:
            text = f"{len(self._took_s)} of {plural(len(self._expected_s), 'case')} done"
            seconds = self._seconds_left()
        if not seconds:
            return text
        if seconds <= 90:
            return f"{text}, about {10 * math.ceil(seconds / 10)} s left"
        return f"{text}, about {round(seconds / 60)} min left"
