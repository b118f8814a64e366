"""Builds a new baseline from a result. Figures that have not moved beyond their noise stay the same, byte for byte."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from compile_gate.checks.registry import CHECKS, headlines
from compile_gate.checks.shared import distances
from compile_gate.checks.shared.autotuning import may_pick_kernels
from compile_gate.checks.shared.known_events import unmatched
from compile_gate.checks.timing import statistics
from compile_gate.checks.timing.comparisons import SMALL_CHANGE
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.measurement import (
    BaselineData,
    Event,
    Flops,
    HostWork,
    Measurement,
    Shapes,
    by_rank,
    differences,
    of_ranks,
)
from compile_gate.schema.results import CaseResult
from compile_gate.schema.timing import Timing
from compile_gate.text.quantities import show
from compile_gate.verdict import growth
from compile_gate.verdict.check_statuses import lost_checks

# Each section of a baseline, and the check whose figures it holds. `speedup` reads the times of `latency`.
_CHECK_OF_SECTION = {
    field: check
    for check in reversed(CHECKS)
    for field in CHECKS[check].needed_fields
    if field in BaselineData.__annotations__
}
_SECTIONS = [name for name in _CHECK_OF_SECTION if name != "timing"]


def _stored_events(events: tuple[Event, ...]) -> tuple[Event, ...]:
    """Return the events without line numbers and torch's wording, which would change the file needlessly."""
    return tuple(
        dataclasses.replace(event, line=None, details=(), when=None, on_break_result=False) for event in events
    )


def _stored_section(section: Any) -> Any:
    """Return a section in the form that a baseline stores, without the parts that only reports need."""
    if isinstance(section, tuple):
        return _stored_events(section)
    if isinstance(section, Shapes):
        return dataclasses.replace(
            section,
            specialised=tuple(Event(kind=event.kind, operation=event.operation) for event in section.specialised),
        )
    if isinstance(section, Flops):
        return dataclasses.replace(section, heaviest=())
    if isinstance(section, HostWork):
        return dataclasses.replace(section, busiest=())
    if hasattr(section, "events"):
        return dataclasses.replace(section, events=_stored_events(section.events))
    return section


def _section_unchanged(name: str, old: Any, new: Any) -> bool:
    """Whether a section is close enough to the old one that the baseline can keep the old one."""
    if isinstance(new, tuple):
        rates = [sorted(-1 if event.per_call is None else event.per_call for event in events) for events in (old, new)]
        return unmatched(new, old) == ([], []) and rates[0] == rates[1]
    if name == "cudagraphs":
        return old.replays_per_call == new.replays_per_call and _section_unchanged("", old.events, new.events)
    if name == "collectives":
        return old.size_bytes == new.size_bytes and _section_unchanged("", old.events, new.events)
    if name == "compile_cost":
        time_moved = new.cold and not (old.cold and 2 / 3 < (new.time_s + 1) / (old.time_s + 1) < 3 / 2)
        load_moved = not 2 / 3 < ((new.load_s or 0) + 0.1) / ((old.load_s or 0) + 0.1) < 3 / 2
        size_moved = not math.isclose(new.package_bytes or 0, old.package_bytes or 0, rel_tol=0.005)  # it embeds paths
        kept = {name: getattr(old, name) for name in ("time_s", "cold", "code_hash", "load_s", "package_bytes")}
        return not (time_moved or load_moved or size_moved) and dataclasses.replace(new, **kept) == old
    return bool(old == new)


def _has_moved(now: Sequence[float], before: Sequence[float], noise: statistics.Noise, margin: float = 0.0) -> bool:
    """Whether a time moved by more than three standard errors, plus `margin`. Any change that fails is that large."""
    estimate = statistics.against_stored(now, before, noise)
    return abs(estimate.mean) > margin + 3 * estimate.error()


def _times_moved(new: Timing, old: Timing, noise: statistics.Noise) -> bool:
    """Whether the stored times moved beyond their noise, or need replacing for another reason.

    Those reasons are that the stages changed, that only the old run was disturbed, or that it lacks device time.
    """
    if old.subject.stages_us.keys() != new.subject.stages_us.keys() or (old.disturbances and not new.disturbances):
        return True
    if new.subject.device_us:
        if not old.subject.device_us:
            return True
        if _has_moved(new.subject.device_us, old.subject.device_us, statistics.KERNELS):
            return True
    wall_times = [(new.subject.typical_us, old.subject.typical_us)]
    wall_times += [(times, old.subject.stages_us[name]) for name, times in new.subject.stages_us.items()]
    if new.speedups and old.speedups:
        wall_times.append((new.speedups, old.speedups))
    return any(_has_moved(now, before, noise, SMALL_CHANGE) for now, before in wall_times)


def _only_checks(measurement: Measurement, checks: frozenset[str]) -> Measurement:
    """Return the measurement without the figures of other checks, which may have been measured along the way."""
    others: dict[str, Any] = {name: None for name, check in _CHECK_OF_SECTION.items() if check not in checks}
    return dataclasses.replace(measurement, **others)


def _without_lost_sections(
    old: BaselineData, new: BaselineData, refreshed: frozenset[str]
) -> tuple[BaselineData, BaselineData]:
    """Return `old` and `new`, with the figures of checks that no longer apply removed from `old`.

    If one of those checks is not being refreshed, remove nothing, and give `new` the old definition of the case.
    """
    checks = lost_checks(new, old)
    lost = {name: check for name, check in _CHECK_OF_SECTION.items() if check in checks}
    if not refreshed.issuperset(lost.values()):
        return old, dataclasses.replace(new, definition=old.definition)
    gone: dict[str, Any] = dict.fromkeys(lost)
    return dataclasses.replace(old, **gone), new


def _baseline_of_rank(case: CaseResult, old: BaselineData | None, checks: frozenset[str]) -> BaselineData:
    """Return one rank's new baseline, which keeps each old section that has not really changed."""
    assert case.measurement
    checks -= {check_status.check for check_status in case.checks if check_status.left_out_by == "flag"}
    new = facts_of(_only_checks(case.measurement, checks))
    new = dataclasses.replace(new, distances=distances.to_store(new.distances, old.distances if old else {}, checks))
    if old:
        old, new = _without_lost_sections(old, new, checks)
    timing = new.timing and dataclasses.replace(new.timing, base=None, base_ratios=())
    sections = {name: _stored_section(getattr(new, name)) for name in _SECTIONS}
    shares = growth.to_store(new.shares, timed=bool(timing)) if new.shares else None
    if old is None:
        return dataclasses.replace(new, timing=timing, shares=shares, **sections)
    flagged = {finding.check for finding in case.findings if finding.acceptable and finding.severity != "info"}
    # These sections may not repeat exactly. Keep their old figures if the new ones passed against them.
    noisy = {
        "custom",
        "outputs",
        "host_work",
        *(("kernels", "memory") if may_pick_kernels(new, old) or "command" in new.definition else ()),
    } - flagged
    noisy -= {figure.check for figure in case.figures if figure.status != "unchanged"}
    noisy = {name for name in noisy if case.reference and getattr(case.reference, name) == getattr(old, name)}
    if (
        new.outputs
        and old.outputs
        and [sketch.path for sketch in new.outputs.sketches] != [sketch.path for sketch in old.outputs.sketches]
    ):
        noisy.discard("outputs")
    reworded = old.environment.torch != new.environment.torch
    for name, section in sections.items():
        before = getattr(old, name)
        if section is None or (
            before is not None and (name in noisy or (not reworded and _section_unchanged(name, before, section)))
        ):
            sections[name] = before
    other_hardware = old.environment.hardware() != new.environment.hardware()
    changed = old.definition != new.definition or any(sections[name] != getattr(old, name) for name in _SECTIONS)
    environment = new.environment
    if timing is None:
        timing = old.timing
        if timing and other_hardware:  # label the kept times with the machine that they were measured on
            kept = old.environment
            environment = dataclasses.replace(environment, device=kept.device, cpu=kept.cpu, threads=kept.threads)
    elif old.timing and not other_hardware:
        due = changed or old.environment != environment or flagged & {"latency", "speedup"}
        if timing.processes < 2 or not (due or _times_moved(timing, old.timing, statistics.noise_of(new))):
            timing = old.timing
    if timing is not old.timing:  # store new times with the kernels, memory and code hash of the same compile
        sections |= {name: section for name in ("kernels", "memory") if (section := getattr(new, name))}
        if (cost := sections["compile_cost"]) and new.compile_cost:
            sections["compile_cost"] = dataclasses.replace(cost, code_hash=new.compile_cost.code_hash)
    # Shares by line never repeat exactly, so replace them only when the times, kernels or memory are replaced.
    moved = timing is not old.timing or (sections["kernels"], sections["memory"]) != (old.kernels, old.memory)
    if not shares or (old.shares and not moved) or checks.isdisjoint({"latency", "kernels", "memory"}):
        shares, new = old.shares, dataclasses.replace(new, share_lines=old.share_lines)
    return dataclasses.replace(new, environment=environment, timing=timing, shares=shares, **sections)


def accepted(case: CaseResult, old: BaselineData | None, checks: frozenset[str] = frozenset(CHECKS)) -> BaselineData:
    """Return the old baseline with the changed figures of `checks` replaced. What was not measured is kept."""
    assert case.measurement
    stored, compared = (dict(enumerate(by_rank(baseline) if baseline else ())) for baseline in (old, case.reference))
    ranks = []
    for rank, now in enumerate(by_rank(case.measurement)):
        now = dataclasses.replace(now, shares=None, share_lines="") if rank else now
        rank_result = dataclasses.replace(case, measurement=now, reference=compared.get(rank))
        ranks.append(_baseline_of_rank(rank_result, stored.get(rank), checks))
    return of_ranks(ranks)


def what_moved(old: BaselineData, new: BaselineData) -> list[str]:
    """Return a short description of each difference between two baselines."""
    before, now = (
        {headline.name: show(headline.value, headline.unit) for headline in headlines(facts)} for facts in (old, new)
    )
    before |= old.definition | old.environment.software() | old.environment.hardware()
    now |= new.definition | new.environment.software() | new.environment.hardware()
    moved = differences(before, now) + (["outputs"] if old.outputs and old.outputs != new.outputs else [])
    return moved or ["details, with the same totals"]
