"""The baseline that a measurement makes. What has not moved beyond its noise stays as it is, byte for byte."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from compile_gate.judge.checks.kernels import same_graph_autotuned
from compile_gate.judge.known import total, unmatched
from compile_gate.judge.timing import statistics
from compile_gate.judge.timing.stored import StoredComparison, noise_of
from compile_gate.records.baselines import facts_of
from compile_gate.records.measurement import SECTIONS, Event, Facts, differences
from compile_gate.records.quantities import show
from compile_gate.records.results import CaseResult

_SECTIONS = [name for name in SECTIONS if name != "timing"]


def _stored_events(events: tuple[Event, ...]) -> tuple[Event, ...]:
    """Without line numbers and wording, which would change the file for nothing."""
    return tuple(dataclasses.replace(event, line=None, details=()) for event in events)


def _stored(section: Any) -> Any:
    if isinstance(section, tuple):
        return _stored_events(section)
    if hasattr(section, "events"):
        return dataclasses.replace(section, events=_stored_events(section.events))
    return section


def _same(name: str, old: Any, new: Any) -> bool:
    if isinstance(new, tuple):
        return unmatched(new, old) == ([], [])
    if name == "cudagraphs":
        return old.replays_per_call == new.replays_per_call and _same("", old.events, new.events)
    if name == "compile_cost":
        time_moved = new.cold and not (old.cold and 2 / 3 < (new.time_s + 1) / (old.time_s + 1) < 3 / 2)
        return not time_moved and dataclasses.replace(new, time_s=old.time_s, cold=old.cold) == old
    return bool(old == new)


def _times_moved(comparison: StoredComparison) -> bool:
    new, old = comparison.timings
    if old.subject.stages_us.keys() != new.subject.stages_us.keys() or (old.disturbances and not new.disturbances):
        return True
    if new.control_us and not old.control_us:
        return True
    pairs = [(new.subject.typical_us, old.subject.typical_us)]
    pairs += [(times, old.subject.stages_us[name]) for name, times in new.subject.stages_us.items()]
    estimates = [comparison.estimate(now, before, 0.0) for now, before in pairs]
    if new.speedups and old.speedups:
        estimates.append(statistics.against_stored(new.speedups, old.speedups, noise_of(comparison.now)))
    # Three errors: fewer than a verdict needs, so whatever `check` would fail is recorded.
    return any(abs(estimate.mean) > 3 * estimate.error() for estimate in estimates)


def accepted(case: CaseResult, old: Facts | None) -> Facts:
    """The old baseline with what moved replaced. What was not measured is kept."""
    assert case.measurement
    new = facts_of(case.measurement)
    timing = new.timing and dataclasses.replace(new.timing, base=None, base_ratios=())
    sections = {name: _stored(getattr(new, name)) for name in _SECTIONS}
    if old is None:
        return dataclasses.replace(new, timing=timing, **sections)
    flagged = {finding.check for finding in case.findings if finding.acceptable and finding.severity != "info"}
    # These may not repeat exactly. If they passed against the old figures, those stay.
    noisy = {"custom", *(("kernels", "memory") if same_graph_autotuned(new, old) else ())} - flagged
    noisy -= {figure.check for figure in case.figures if figure.status != "unchanged"}
    noisy = {name for name in noisy if case.reference and getattr(case.reference, name) == getattr(old, name)}
    reworded = old.environment.torch != new.environment.torch
    for name, section in sections.items():
        before = getattr(old, name)
        if section is None or (
            before is not None and (name in noisy or (not reworded and _same(name, before, section)))
        ):
            sections[name] = before
    other_hardware = old.environment.hardware() != new.environment.hardware()
    changed = old.definition != new.definition or any(sections[name] != getattr(old, name) for name in _SECTIONS)
    environment = new.environment
    if timing is None:
        timing = old.timing
        if timing and other_hardware:  # the times that are kept stay labelled with the machine that gave them
            kept = old.environment
            environment = dataclasses.replace(environment, device=kept.device, cpu=kept.cpu, threads=kept.threads)
    elif old.timing and not other_hardware:
        due = changed or old.environment != environment or flagged & {"latency", "speedup"}
        if timing.processes < 2 or not (due or _times_moved(StoredComparison(case.measurement, old))):
            timing = old.timing
    if timing is not old.timing:  # new times go with the compile that gave them
        sections |= {name: section for name in ("kernels", "memory") if (section := getattr(new, name))}
    return dataclasses.replace(new, environment=environment, timing=timing, **sections)


def headlines(facts: Facts) -> Iterator[tuple[str, float, str, bool]]:
    """A baseline's gated figures, as (name, value, unit, whether higher is better)."""
    events = {
        "graph breaks": facts.graph_breaks,
        "recompiles": facts.recompiles,
        "CUDA graph gaps": facts.cudagraphs.events if facts.cudagraphs else None,
        "host syncs": facts.host_syncs,
    }
    yield from ((name, total(found), "", False) for name, found in events.items() if found is not None)
    for name, section, field, unit in (
        ("operators outside graphs", facts.coverage, "outside_ops", ""),
        ("kernels", facts.kernels, "per_call", ""),
        ("launches", facts.kernels, "launches_per_call", ""),
        ("memory per call", facts.memory, "working_bytes", "B"),
        ("peak memory", facts.memory, "peak_bytes", "B"),
        ("FLOPs", facts.flops, "per_call", "FLOP"),
        ("captured operators", facts.compile_cost, "ops", ""),
        ("guards", facts.compile_cost, "guards", ""),
    ):
        if (value := getattr(section, field, None)) is not None:
            yield name, value, unit, False
    if facts.cudagraphs:
        yield "replays CUDA graphs", float(facts.cudagraphs.replays_per_call > 0), "", True
    if facts.timing:
        yield "latency", facts.timing.subject.latency_us, "us", False
        for name, times in facts.timing.subject.stages_us.items():
            yield f"stage {name}", sum(times) / len(times), "us", False
    for name, metric in (facts.custom or {}).items():
        yield f"metric {name}", metric.value, metric.unit, metric.better == "higher"


def what_moved(old: Facts, new: Facts) -> list[str]:
    before, now = ({name: show(value, unit) for name, value, unit, _ in headlines(facts)} for facts in (old, new))
    before |= old.definition | old.environment.software() | old.environment.hardware()
    now |= new.definition | new.environment.software() | new.environment.hardware()
    return differences(before, now) or ["details, with the same totals"]
