"""Checks the regions of one command, once its first run has listed them."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from compile_gate.engine.cases import conclusion
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.commands.runs import Runs
from compile_gate.engine.regions import selection
from compile_gate.engine.regions.region_case import check_region
from compile_gate.engine.regions.script import ReplayedScript
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.run_in_workers import run_in_workers
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.cases import CaseSpec, pick
from compile_gate.schema.measurement import BaselineData, Region
from compile_gate.schema.protocol import Load
from compile_gate.schema.results import CaseResult
from compile_gate.verdict import inheritance, steps

Listed = Mapping[str, dict[int, Region]]  # by name and rank
Configure = Callable[[CaseSpec], CaseConfig]  # returns the rules and the baseline of a region's case

_SOME_RANKS = "Several ranks call it, but not all of them."
_NOT_REACHED = "The command's second run did not reach it."


def _spec_of(command: CaseSpec, listed: dict[int, Region]) -> CaseSpec:
    region, ranks = selection.first_of(listed), len(selection.to_replay(listed).ranks)
    return dataclasses.replace(
        command,
        id=f"{command.id}/{region.name}",
        location=region.location or command.location,
        command=None,
        is_region=True,
        exclusive=True,
        ranks=ranks if ranks > 1 else None,
    )


def _replay(
    runner: Runner,
    command: CaseConfig,
    load: Load,
    listed: Listed,
    configs: Mapping[str, CaseConfig],
    artifacts: Path | None = None,
) -> dict[str, CaseResult]:
    """Check the regions named in `configs`, and return their results by name."""
    assert command.spec.command
    results, remaining = {}, {}
    for name, case_config in configs.items():
        if 1 < len(listed[name]) < selection.first_of(listed[name]).world_size:
            results[name] = conclusion.not_replayed(case_config, _SOME_RANKS)
        else:
            remaining[name] = selection.to_replay(listed[name])
    workspace = runner.workspace
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=workspace.scratch, ignore_cleanup_errors=True))
        runs = Runs(runner, command, Path(folder))
        stack.enter_context(workspace.heartbeat.watched(runs.activity))
        script = stack.enter_context(closing(ReplayedScript(workspace, runs, command.spec.command, load.tree)))
        while remaining:
            pause = script.run_to_any(remaining)
            if pause is None:
                break
            del remaining[pause.region.name]
            results[pause.region.name] = check_region(runner, configs[pause.region.name], script, pause, artifacts)
        for name in remaining:
            results[name] = conclusion.not_replayed(configs[name], f"{_NOT_REACHED} {script.failure}".strip())
    return results


def _in_the_base(
    runner: Runner,
    command: CaseConfig,
    base: BaseRevision,
    listing: BaselineData | None,
    configs: dict[str, CaseConfig],
) -> dict[str, CaseResult]:
    """Return the results of the same regions in the base revision, as far as it has them and can run.

    `listing` is the measurement of the base's command. If there is none yet, the command is run for it.
    """
    try:
        found = base.find(command.ids_in_base, command.spec.suite_file)
        if not found or not found[1].command:
            return {}
        load, spec = found
        spec = dataclasses.replace(spec, command=dataclasses.replace(found[1].command, calls=command.calls))
        command = dataclasses.replace(command, spec=spec, pairing=None, checks=frozenset({"fallback"}))
        if listing is None:
            result, inputs = run_in_workers(runner, command, load)
            listing = None if inputs and base.doubt(inputs) else result.measurement
        listed = selection.regions_by_rank(listing)
        return _replay(runner, command, load, listed, {name: configs[name] for name in configs if name in listed})
    except WorkerError:  # the command's own result says why the base cannot run
        return {}


def _with_inheritance(
    runner: Runner,
    command: CaseConfig,
    base: BaseRevision,
    configs: dict[str, CaseConfig],
    results: dict[str, CaseResult],
) -> dict[str, CaseResult]:
    """Replay the regions that failed in the base revision too, and return them with the failures that it has marked."""
    to_try = {}
    for name, result in results.items():
        checks = inheritance.checks_to_try(result, configs[name].checks, against_stored=True)
        if checks:
            to_try[name] = dataclasses.replace(configs[name], checks=checks)
    in_base = _in_the_base(runner, command, base, None, to_try) if to_try else {}
    return {
        name: steps.mark_inherited(
            results[name], base_result, configs[name].rules, to_try[name].checks, may_inherit=True
        )
        for name, base_result in in_base.items()
    }


def _selected(command: CaseSpec, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the regions that the config selects, and that `-k` does if it names regions and not the whole command."""
    assert command.command
    names = selection.wanted(command.command, names)
    if not patterns or any(pick(pattern, [command.id]) for pattern in patterns):
        return list(names)
    ids = [f"{command.id}/{name}" for name in names]
    picked = {case_id for pattern in patterns for case_id in pick(pattern, ids)}
    return [name for name, case_id in zip(names, ids, strict=True) if case_id in picked]


def with_regions(
    runner: Runner,
    command: CaseConfig,
    load: Load,
    result: CaseResult,
    configure: Configure,
    base: BaseRevision | None = None,
    artifacts: Path | None = None,
) -> list[CaseResult]:
    """Return the result of a case, followed by those of its regions if it is a command that has any."""
    listed = selection.regions_by_rank(result.measurement)
    if not command.spec.command or not listed:
        return [result]
    selected = _selected(command.spec, list(listed), runner.workspace.options.patterns)
    configs = {name: configure(_spec_of(command.spec, listed[name])) for name in selected}
    names = selection.by_priority(
        [selection.first_of(listed[name]) for name in selected if configs[name].measures_anything],
        [selection.first_of(ranks) for ranks in selection.regions_by_rank(result.reference).values()],
        [name for name, case_config in configs.items() if case_config.stored],
        command.refreshing,
    )
    configs = {name: configs[name] for name in selected if name in names[: selection.MAX_REGIONS]}
    may_inherit = [name for name, case_config in configs.items() if case_config.pairing == "base"]
    against = [name for name, case_config in configs.items() if case_config.pairing == "against"]
    # The base revision runs in a replay of its own, so the plan of a region never asks for it.
    configs = {name: dataclasses.replace(case_config, pairing=None) for name, case_config in configs.items()}
    has_run_in_the_base = result.reference is not None and result.reference != command.stored
    if base and against and has_run_in_the_base:
        to_compare = {name: configs[name] for name in against}
        for name, in_base in _in_the_base(runner, command, base, result.reference, to_compare).items():
            if in_base.measurement:
                configs[name] = dataclasses.replace(configs[name], stored=facts_of(in_base.measurement))
    results = _replay(runner, command, load, listed, configs, artifacts)
    if base:
        results |= _with_inheritance(runner, command, base, configs, {name: results[name] for name in may_inherit})
    return steps.join_regions(result, [results[name] for name in configs], names[selection.MAX_REGIONS :])
