"""Checks the regions of one command, once its first run has listed them."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from compile_gate.engine.cases import conclusion
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.commands.runs import Runs
from compile_gate.engine.regions import explaining, selection
from compile_gate.engine.regions.rounds import check_regions
from compile_gate.engine.regions.script import ReplayedScript
from compile_gate.engine.regions.script_pair import ScriptPair
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.run_in_workers import run_in_workers
from compile_gate.engine.runner import Runner
from compile_gate.engine.timing.case_lock import CaseLock
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.cases import CaseSpec, pick
from compile_gate.schema.measurement import BaselineData, Region
from compile_gate.schema.protocol import Load
from compile_gate.schema.results import CaseResult
from compile_gate.schema.variants import AOT_INDUCTOR
from compile_gate.verdict import inheritance, steps

Listed = Mapping[str, dict[int, Region]]  # by name and rank
Configure = Callable[[CaseSpec], CaseConfig]  # returns the rules and the baseline of a region's case

_SOME_RANKS = "Several ranks call it, but not all of them."


def _spec_of(command: CaseSpec, listed: dict[int, Region]) -> CaseSpec:
    """Return the spec of the case that checks one of the command's regions."""
    region = selection.first_of(listed)
    ranks = len(selection.to_replay(listed).ranks)
    return dataclasses.replace(
        command,
        id=f"{command.id}/{region.name}",
        location=region.location or command.location,
        command=None,
        is_region=True,
        compiler=AOT_INDUCTOR.name if region.is_package else command.compiler,
        exclusive=True,
        ranks=ranks if ranks > 1 else None,
    )


@dataclass(frozen=True)
class _ListedCommand:
    """A command in one revision, with the regions that its first run listed."""

    case_config: CaseConfig
    load: Load
    measurement: BaselineData | None

    @cached_property
    def regions(self) -> Listed:
        return selection.regions_by_rank(self.measurement)

    def can_pause_at(self, name: str) -> bool:
        """Whether a region is called by one rank or by all. A replay cannot pause only a part of a process group."""
        listed = self.regions[name]
        return len(listed) == 1 or len(listed) >= selection.first_of(listed).world_size

    def script(
        self, runner: Runner, undo: ExitStack, folder: Path, lock: CaseLock, names: Iterable[str]
    ) -> ReplayedScript:
        """Return the script that pauses at the regions in `names`, leaving out those that it cannot replay."""
        command = self.case_config.spec.command
        assert command
        runs = Runs(runner, self.case_config, folder, lock)
        undo.enter_context(runner.workspace.heartbeat.watched(runs.activity, runs.is_waiting))
        replayable = [name for name in names if name in self.regions and self.can_pause_at(name)]
        regions = {name: selection.to_replay(self.regions[name]) for name in replayable}
        return ReplayedScript(runner.workspace, runs, command, self.load.tree, regions)

    def memory_share(self, runner: Runner) -> float:
        """Return the share of the device's memory that the command took, or 1 if that was not measured."""
        if self.measurement is None or self.measurement.memory is None:
            return 1.0
        return self.measurement.memory.peak_bytes / runner.admission.capacity_bytes


def _replay(
    runner: Runner,
    command: _ListedCommand,
    configs: Mapping[str, CaseConfig],
    find_base: Callable[[], _ListedCommand | None] = lambda: None,
    artifacts: Path | None = None,
) -> dict[str, CaseResult]:
    """Check those regions named in `configs` that the command has, and return their results by name."""
    with ExitStack() as undo:
        temporary = tempfile.TemporaryDirectory(dir=runner.workspace.scratch, ignore_cleanup_errors=True)
        folder = Path(undo.enter_context(temporary))
        lock = CaseLock(runner.device_lock, len(runner.machine.gpus))

        def script_of_base() -> ReplayedScript | None:
            in_base = find_base()
            return in_base.script(runner, undo, folder, lock, configs) if in_base else None

        script = command.script(runner, undo, folder, lock, configs)
        # The runs of both revisions start and end in any order, so the device is reserved once for them all.
        undo.enter_context(runner.admission.alone(command.case_config.spec.id))
        replayable = {name: configs[name] for name in script.regions}
        with closing(ScriptPair(script, script_of_base, command.memory_share(runner))) as scripts:
            results = check_regions(runner, scripts, replayable, folder, artifacts)
    for name in (configs.keys() & command.regions.keys()) - replayable.keys():
        results[name] = conclusion.not_replayed(configs[name], _SOME_RANKS)
    return results


def _list_in_the_base(
    runner: Runner, command: CaseConfig, base: BaseRevision | None, measurement: BaselineData | None
) -> _ListedCommand | None:
    """Return the base revision's command with its regions, or None if it is missing or cannot be trusted.

    `measurement` is that command's, if it has run already. Otherwise it is run now, to list its regions.
    """
    if base is None:
        return None
    try:
        found = base.find(command.ids_in_base, command.spec.suite_file)
    except WorkerError:  # the command's own result says why the base cannot run
        return None
    if not found:
        return None
    load, spec = found
    if not spec.command:
        return None
    spec = dataclasses.replace(spec, command=dataclasses.replace(spec.command, calls=command.calls))
    command = dataclasses.replace(command, spec=spec, pairing=None, checks=frozenset({"fallback"}))
    if measurement is None:
        result, inputs = run_in_workers(runner, command, load)
        if inputs and base.doubt(inputs):
            return None
        measurement = result.measurement
    return _ListedCommand(command, load, measurement)


def _with_base_as_baseline(
    runner: Runner, in_base: _ListedCommand | None, configs: Mapping[str, CaseConfig]
) -> dict[str, CaseConfig]:
    """Measure regions in the base revision, and return their configs with that measurement as the baseline."""
    if in_base is None:
        return {}
    # The base is only measured here, so it has nothing to be compared with.
    to_measure = {name: dataclasses.replace(configs[name], pairing=None, stored=None) for name in configs}
    return {
        name: dataclasses.replace(configs[name], stored=facts_of(result.measurement))
        for name, result in _replay(runner, in_base, to_measure).items()
        if result.measurement
    }


def _with_inheritance(
    runner: Runner,
    find_base: Callable[[], _ListedCommand | None],
    configs: Mapping[str, CaseConfig],
    results: Mapping[str, CaseResult],
) -> dict[str, CaseResult]:
    """Replay the failed regions in the base revision, and return their results with its failures marked inherited."""
    to_try = {}
    for name, result in results.items():
        checks = inheritance.checks_to_try(result, configs[name].checks, against_stored=True)
        if checks:
            to_try[name] = dataclasses.replace(configs[name], checks=checks, pairing=None)
    in_base = find_base() if to_try else None
    if in_base is None:
        return {}
    return {
        name: steps.mark_inherited(
            results[name], base_result, configs[name].rules, to_try[name].checks, may_inherit=True
        )
        for name, base_result in _replay(runner, in_base, to_try).items()
    }


def _selected(command: CaseSpec, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the regions that both the config and `-k` select. A `-k` that matches the command selects them all."""
    assert command.command
    names = selection.wanted(command.command, names)
    if not patterns or any(pick(pattern, [command.id]) for pattern in patterns):
        return list(names)
    ids = [f"{command.id}/{name}" for name in names]
    picked = {case_id for pattern in patterns for case_id in pick(pattern, ids)}
    return [name for name, case_id in zip(names, ids, strict=True) if case_id in picked]


def _within_the_limit(
    configs: Mapping[str, CaseConfig], listed: Listed, reference: BaselineData | None, refreshing: bool
) -> tuple[list[str], list[str]]:
    """Return the names of the regions to check, and of those that are left out because there are too many."""
    now = [selection.first_of(listed[name]) for name, case_config in configs.items() if case_config.measures_anything]
    before = [selection.first_of(ranks) for ranks in selection.regions_by_rank(reference).values()]
    with_a_baseline = [name for name, case_config in configs.items() if case_config.stored]
    names = selection.by_priority(now, before, with_a_baseline, refreshing)
    return names[: selection.MAX_REGIONS], names[selection.MAX_REGIONS :]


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
    to_check, left_out = _within_the_limit(configs, listed, result.reference, command.refreshing)
    configs = {name: configs[name] for name in selected if name in to_check}
    may_inherit = [name for name, case_config in configs.items() if case_config.pairing == "base"]
    against = [name for name, case_config in configs.items() if case_config.pairing == "against"]
    has_run_in_the_base = result.reference is not None and result.reference != command.stored
    base_measurement = result.reference if has_run_in_the_base else None
    find_base = cache(partial(_list_in_the_base, runner, command, base, base_measurement))
    # Under `--against`, a separate replay first measures the base revision to get a baseline. After that the base is
    # used as under `--base`: to time both revisions side by side.
    configs |= {name: dataclasses.replace(configs[name], pairing="base") for name in against}
    if against and has_run_in_the_base:
        configs |= _with_base_as_baseline(runner, find_base(), {name: configs[name] for name in against})
    results = _replay(runner, _ListedCommand(command, load, result.measurement), configs, find_base, artifacts)
    results |= _with_inheritance(runner, find_base, configs, {name: results[name] for name in may_inherit})
    if command.explaining:
        result, results = explaining.with_step_shares(result, results)
    return steps.join_regions(result, [results[name] for name in configs], left_out)
