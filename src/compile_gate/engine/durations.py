"""Stores a rough duration for each case in its baseline, and predicts from those how long a run's cases take."""

import statistics
from collections.abc import Iterable, Mapping

from compile_gate.errors import UsageError
from compile_gate.schema.baselines import Store
from compile_gate.schema.results import CaseResult
from compile_gate.text.quantities import significant

SAMPLING = "further samples"  # the phase that the rule's `time_budget` bounds
# These phases depend on the other cases of the run, or come only with a refresh or a failure.
_UNUSUAL_PHASES = ("waiting", SAMPLING, "the first pair", "finding the base", "trying the base", "locating")
_KEEP_FACTOR = 2  # a stored duration is kept while the measured one is within this factor of it


def to_store(result: CaseResult, stored_s: float | None) -> float | None:
    """Return the duration to put in a baseline that is being written. A new duration alone never rewrites one."""
    seconds = sum(spent for phase, spent in result.seconds.items() if phase not in _UNUSUAL_PHASES)
    if not seconds:
        return stored_s
    if result.measurement and result.measurement.coverage and result.measurement.coverage.regions:
        seconds *= 2  # a command runs again for its regions
    if stored_s and stored_s / _KEEP_FACTOR <= seconds <= stored_s * _KEEP_FACTOR:
        return stored_s
    return max(1.0, significant(seconds, 2))


def stored(store: Store, runner: str, ids: Iterable[str]) -> dict[str, float]:
    """Return the seconds of each of these cases whose baseline holds them."""
    found = {}
    for case_id in ids:
        try:
            baseline = store.read(runner, case_id)
        except UsageError:  # the run that has this case reports the damage
            continue
        if baseline and baseline.duration_s:
            found[case_id] = baseline.duration_s
    return found


def for_all(known: Mapping[str, float], ids: Iterable[str]) -> dict[str, float]:
    """Return seconds for every case. One of unknown length counts as the median of the others."""
    typical = statistics.median(known.values()) if known else 1.0
    return {case_id: known.get(case_id, typical) for case_id in ids}
