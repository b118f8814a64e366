"""Works out, for `explain`, what share of a script's step each region takes, and what share runs compiled."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from compile_gate.engine.regions import selection
from compile_gate.schema.measurement import Anatomy
from compile_gate.schema.results import CaseResult


def _anatomy(result: CaseResult) -> Anatomy | None:
    return result.measurement.anatomy if result.measurement else None


def _with_anatomy(result: CaseResult, **fields: Any) -> CaseResult:
    assert result.measurement and result.measurement.anatomy
    anatomy = dataclasses.replace(result.measurement.anatomy, **fields)
    return dataclasses.replace(result, measurement=dataclasses.replace(result.measurement, anatomy=anatomy))


def _with_script_figures(region: CaseResult, command: Anatomy, calls_per_s: float) -> CaseResult:
    """Return a region with its share of the script's step, and with its compile times from the first run.

    The replay's own compile times say little, since it finds the caches warm.
    """
    anatomy = _anatomy(region)
    if anatomy is None or region.measurement is None:
        return region
    functions = {(frame.function, frame.location) for frame in anatomy.compiles}
    compiles = tuple(frame for frame in command.compiles if (frame.function, frame.location) in functions)
    step_share = None
    if calls_per_s and region.measurement.timing:
        call_s = region.measurement.timing.subject.latency_us / 1e6
        step_share = min(1.0, calls_per_s * call_s)
    return _with_anatomy(region, compiles=compiles or anatomy.compiles, step_share=step_share)


def with_step_shares(
    command: CaseResult, regions: Mapping[str, CaseResult]
) -> tuple[CaseResult, dict[str, CaseResult]]:
    """Return the results of a command and of its regions, by name, with `step_share` filled in.

    For a region, that is the share of the script's step that its calls take. For the command, it is the share that
    runs compiled, which stays unknown if any region of the step was not timed.
    """
    anatomy = _anatomy(command)
    if anatomy is None:
        return command, dict(regions)
    listed = selection.regions_by_rank(command.measurement)
    rates = {name: selection.first_of(ranks).calls_per_s for name, ranks in listed.items()}
    regions = {name: _with_script_figures(region, anatomy, rates[name]) for name, region in regions.items()}
    in_the_step = [name for name, rate in rates.items() if rate]
    compiled_shares = []
    for name in in_the_step:
        of_region = _anatomy(regions[name]) if name in regions else None
        if of_region and of_region.step_share is not None:
            compiled_shares.append(of_region.step_share * (of_region.compiled_time or 0))
    if in_the_step and len(compiled_shares) == len(in_the_step):
        command = _with_anatomy(command, step_share=min(1.0, sum(compiled_shares)))
    return command, regions
