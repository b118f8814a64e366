"""Finds the cases that were renamed, moved or deleted, so that such a change cannot hide a regression."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from compile_gate.config.checks import Rules
from compile_gate.config.project import CONFIG_FILES
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.discovery import Catalogue
from compile_gate.engine.parallel import in_parallel
from compile_gate.engine.renames import matching
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.run_in_workers import run_in_workers
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers.process import WorkerError
from compile_gate.engine.workspace import Workspace
from compile_gate.errors import UsageError
from compile_gate.schema.baselines import Baseline, Store, readable_baseline
from compile_gate.schema.cases import CaseSpec, matches
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.protocol import Load
from compile_gate.text.wording import quote

_NOT_READ_BY_SUITES = (".md", ".rst")


@dataclass(frozen=True)
class RenameLookup:
    """The renamed and deleted cases of a run, with notes about them for the report."""

    former_ids: dict[str, str]  # each renamed case's former id, by its current id
    moved: dict[tuple[str, str], Baseline]  # baselines that the change has already moved, by runner and former id
    deleted: list[str]  # the ids of the base revision's cases that no longer exist
    notes: list[str]


def _may_have_deleted_cases(base: BaseRevision, has_baselines: bool) -> bool:
    """Whether the changed files could have removed a case, so that the base's suites are worth importing.

    If there are baselines, only changes to suites and the config count: when another file shrinks a parameter grid, the
    orphaned baselines show it.
    """
    changed = [path for path in base.changed_files if path.suffix not in _NOT_READ_BY_SUITES]
    if not has_baselines:
        return bool(changed)
    return any(matches("gate_*.py", path.name) or path.name in CONFIG_FILES for path in changed)


def _cases_of_the_base(
    base: BaseRevision, workspace: Workspace, catalogue: Catalogue, has_baselines: bool
) -> tuple[dict[str, CaseSpec], list[str]]:
    """Return the base revision's cases, and a note for each suite that cannot be listed.

    No cases are returned unless the run covers the whole project and the change may have deleted some.
    """
    cases: dict[str, CaseSpec] = {}
    problems = []
    if catalogue.whole and _may_have_deleted_cases(base, has_baselines and not workspace.options.against):
        try:
            for suite in base.suites():
                try:
                    cases |= base.cases_in(suite)
                except WorkerError as error:
                    problems.append(f"Cases that were deleted from {quote(suite)} cannot be listed: {error}")
        except WorkerError as error:
            problems.append(f"Deleted cases cannot be listed: {error}")
    return cases, problems


def _added_baselines(base: BaseRevision, store: Store, runner: str) -> dict[str, Baseline]:
    """Return, by id, the runner's baselines whose files the base revision does not have."""
    added = {}
    for file in store.files(runner):
        path = (store.folder / file).resolve()
        if path.is_file() and path not in base.baseline_files:
            baseline = readable_baseline(path.read_bytes())
            if baseline:
                added[baseline.id] = baseline
    return added


def _moved_baselines(base: BaseRevision, store: Store) -> dict[tuple[str, str], Baseline]:
    """Return the baselines that the change has moved to a new id, by their runner and their old id."""
    gone = []
    for path, data in base.baseline_files.items():
        if not path.exists():
            old = readable_baseline(data)
            if old:
                gone.append(old)
    moved = {}
    for runner in {old.runner for old in gone}:
        new = _added_baselines(base, store, runner)
        gone_by_id = {old.id: old for old in gone if old.runner == runner}
        for new_id, old_id in matching.match(new, gone_by_id).items():
            moved[runner, old_id] = new[new_id]
    return moved


def _measure_identity(runner: Runner, spec: CaseSpec, load: Load) -> BaselineData | None:
    """Return the data by which a case is recognized: its calls and outputs, measured in eager mode only.

    A script is not run, and is recognized by its definition alone.
    """
    if spec.command:
        return BaselineData(environment=runner.environment, definition=spec.definition(None))
    case_config = CaseConfig(
        spec=dataclasses.replace(spec, eager_only=True),
        runner=runner.key,
        environment=runner.environment,
        rules=Rules(),
        checks=frozenset({"outputs"}),
        capacity=runner.capacity,
        gpus=len(runner.machine.gpus),
    )
    with suppress(UsageError):  # the case's real run will report the error
        return run_in_workers(runner, case_config, load)[0].measurement
    return None


def _measure_identities(runner: Runner, cases: list[tuple[CaseSpec, Load]]) -> dict[str, BaselineData]:
    """Measure the identity of each case in parallel, and return those that could be measured by their ids."""
    found = in_parallel(lambda case: _measure_identity(runner, *case), cases, runner.parallel)
    return {spec.id: identity for (spec, _), identity in zip(cases, found, strict=True) if identity}


def trace(
    runner: Runner, catalogue: Catalogue, store: Store, orphans: Sequence[str], base: BaseRevision | None
) -> RenameLookup:
    """Match the cases that have no baseline with those that disappeared, and return the renames and deletions.

    `orphans` are the baseline files that have no case. Nothing is built unless one case is new and another is gone.
    """
    in_base: dict[str, CaseSpec] = {}
    notes: list[str] = []
    moved = {}
    if base:
        moved = _moved_baselines(base, store)
        in_base, notes = _cases_of_the_base(base, runner.workspace, catalogue, bool(store.files(runner.key)))
    former_ids = {new.id: old_id for (key, old_id), new in moved.items() if key == runner.key}
    readable = (readable_baseline((store.folder / file).read_bytes()) for file in orphans)
    stored: dict[str, BaselineData] = {baseline.id: baseline for baseline in readable if baseline}
    gone = [spec for spec in in_base.values() if spec.id not in catalogue.cases and spec.id not in former_ids.values()]
    without_baseline = (
        catalogue.cases[case_id] for case_id in catalogue.in_shard if not store.path(runner.key, case_id).exists()
    )
    new = [spec for spec in without_baseline if stored or spec.id not in in_base]
    if new and (stored or gone):
        base_cases = []
        for spec in gone:
            if base and spec.id not in stored:
                found = base.find([spec.id], spec.suite_file)
                if found:
                    base_cases.append((spec, found[0]))
        new_identities = _measure_identities(runner, [(spec, catalogue.loads[spec.suite_file]) for spec in new])
        old_identities = _measure_identities(runner, base_cases) | stored
        former_ids |= matching.match(new_identities, old_identities)
    notes += [f"{quote(new_id)} is {quote(old)} of the base." for new_id, old in former_ids.items() if old in in_base]
    deleted = [spec.id for spec in gone if spec.id not in former_ids.values()]
    return RenameLookup(former_ids, moved, deleted, notes)
