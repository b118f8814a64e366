"""Finds where a change loosens the gate itself: baselines and rules that are more lenient than at its base."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from compile_gate.checks.registry import CHECKS, headlines
from compile_gate.checks.shared.known_events import unmatched
from compile_gate.checks.timing import statistics
from compile_gate.config.checks import Rules
from compile_gate.config.rules import flatten
from compile_gate.config.settings import Config
from compile_gate.schema.baselines import Baseline
from compile_gate.schema.results import Loosened
from compile_gate.text.quantities import show

_LEVELS = ("fail", "warn", "off")
_NONFINITE = (False, None, True)  # from strict to lenient, like the levels


def _spread(baseline: Baseline) -> float:
    """Return the spread of a baseline's wall times between processes."""
    times = baseline.timing.subject.typical_us if baseline.timing else (1.0,)
    return statistics.against_value(times, 1.0, statistics.noise_of(baseline)).spread


def baselines(old: Baseline, new: Baseline | None) -> Iterator[Loosened]:
    """Yield each way in which the new baseline is more lenient than the old. `new` is None if it was deleted."""
    subject = f"{old.id} on {old.runner}"
    if new is None:
        yield Loosened(subject=subject, what="baseline", old="present", new="deleted")
        return
    now = {headline.name: headline for headline in headlines(new)}
    for was in headlines(old):
        figure, before = now.get(was.name), show(was.value, was.unit)
        if figure and figure.higher_is_better != was.higher_is_better:
            better = ("higher", "lower") if was.higher_is_better else ("lower", "higher")
            yield Loosened(subject=subject, what=f"{was.name}, better when", old=better[0], new=better[1])
        elif figure is None or (figure.value < was.value if was.higher_is_better else figure.value > was.value):
            after = show(figure.value, was.unit) if figure else "deleted"
            if after != before:
                yield Loosened(subject=subject, what=was.name, old=before, new=after)
    for what, new_events, old_events in (
        ("known graph break", new.graph_breaks, old.graph_breaks),
        ("known recompile", new.recompiles, old.recompiles),
        ("known CUDA graph gap", new.cudagraphs and new.cudagraphs.events, old.cudagraphs and old.cudagraphs.events),
    ):
        for event in unmatched(new_events or (), old_events or ())[0]:
            yield Loosened(subject=subject, what=what, old="none", new=f"{event.kind} {event.operation}".strip())
    if len(new.other_ranks) < len(old.other_ranks):
        ranks = [str(1 + len(baseline.other_ranks)) for baseline in (old, new)]
        yield Loosened(subject=subject, what="ranks", old=ranks[0], new=ranks[1])
    if old.outputs and old.outputs != new.outputs:
        yield Loosened(subject=subject, what="outputs", old="recorded", new="changed" if new.outputs else "deleted")
    if old.timing and new.timing and _spread(new) > max(3 * _spread(old), 0.05):
        yield Loosened(
            subject=subject, what="spread of times", old=show(_spread(old), "%"), new=show(_spread(new), "%")
        )
    for name, part in old.environment.hardware().items():  # times from other hardware are not compared
        if (other := new.environment.hardware()[name]) != part:
            yield Loosened(subject=subject, what=name, old=part, new=other)


def _looser(key: str, old: Any, new: Any) -> bool:
    """Whether the new value of the rule setting `key` is more lenient than the old."""
    words = key.split(".")
    if old in _LEVELS and new in _LEVELS:
        return _LEVELS.index(new) > _LEVELS.index(old)
    if words[-1] == "allow_nonfinite":
        return _NONFINITE.index(new) > _NONFINITE.index(old)
    if words[-1] in ("processes", "time_budget"):
        return bool(new < old)
    if (
        words[-1] in ("atol", "rtol")
        or key == "outputs.tolerance"
        or (words[-1] in ("tolerance", "floor") and "metrics" in words)
    ):
        # The default depends on the case, so any value that replaces it may be looser.
        return new is not None and (old is None or new > old)
    if old is None or new is None:
        return new is None
    return bool(new < old if words[-1] == "min" else new > old)


def _loosened_settings(old: Rules, new: Rules) -> Iterator[tuple[str, str, str]]:
    """Yield the key, the old text and the new text of each setting that became more lenient."""
    for check in CHECKS if old != new else ():
        before, now = flatten(old.of(check), check), flatten(new.of(check), check)
        for key in sorted(before.keys() | now.keys()):
            (was, was_text), (value, text) = (side.get(key, (None, "unset")) for side in (before, now))
            if was != value and _looser(key, was, value):
                yield key, was_text, text


def rules(old: Config, new: Config, ids_by_runner: Mapping[str, Sequence[str]]) -> Iterator[Loosened]:
    """Yield each rule that became more lenient, and any change to the config's `paths` or `baselines`.

    Rules are compared by their effect on each case, so that overrides that were reordered or now match other cases are
    seen too.
    """
    cases: dict[tuple[str, str, str], set[str]] = {}
    for runner, ids in ids_by_runner.items():
        before, now = old.rules_for(ids, runner), new.rules_for(ids, runner)
        for case_id in ids:
            for change in _loosened_settings(before[case_id], now[case_id]):
                cases.setdefault(change, set()).add(case_id)
    for (key, was, value), ids_hit in cases.items():
        first, *rest = sorted(ids_hit)
        subject = first + (f" and {len(rest)} more" if rest else "")
        yield Loosened(subject=subject, what=f"rule {key}", old=was, new=value)
    for key in ("paths", "baselines"):
        if getattr(old, key) != getattr(new, key):
            yield Loosened(subject="config", what=key, old=str(getattr(old, key)), new=str(getattr(new, key)))
