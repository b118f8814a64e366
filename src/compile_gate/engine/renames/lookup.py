"""Which cases were renamed, moved or deleted, so that none of that hides a regression."""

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
    former_ids: dict[str, str]  # by the present ids
    moved: dict[tuple[str, str], Baseline]  # those that the change has moved already, by runner and former id
    deleted: list[str]  # cases of the base revision
    notes: list[str]


def _may_have_deleted_cases(base: BaseRevision, has_baselines: bool) -> bool:
    """Listing the base's cases means importing its suites. Baselines show a grid that another file has shrunk."""
    changed = [path for path in base.changed_files if path.suffix not in _NOT_READ_BY_SUITES]
    if not has_baselines:
        return bool(changed)
    return any(matches("gate_*.py", path.name) or path.name in CONFIG_FILES for path in changed)


def _cases_of_the_base(
    base: BaseRevision, workspace: Workspace, catalogue: Catalogue, has_baselines: bool
) -> tuple[dict[str, CaseSpec], list[str]]:
    """Its cases, if they may be others than the working tree's; and a note for each suite that cannot be listed."""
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


def _moved_baselines(base: BaseRevision, store: Store) -> dict[tuple[str, str], Baseline]:
    """The baselines that the change has under a new id, by their runner and their old id."""
    gone = [old for path, data in base.baseline_files.items() if not path.exists() and (old := readable_baseline(data))]
    moved = {}
    for runner in {old.runner for old in gone}:
        paths = ((store.folder / file).resolve() for file in store.files(runner))
        added = (
            readable_baseline(path.read_bytes()) for path in paths if path.is_file() and path not in base.baseline_files
        )
        new = {each.id: each for each in added if each}
        for new_id, old_id in matching.match(new, {old.id: old for old in gone if old.runner == runner}).items():
            moved[runner, old_id] = new[new_id]
    return moved


def _identity(runner: Runner, spec: CaseSpec, load: Load) -> BaselineData | None:
    """The calls and the numbers of a case, from its eager build alone."""
    if spec.command:
        return BaselineData(environment=runner.environment, definition=spec.definition(None))
    case_config = CaseConfig(
        spec=dataclasses.replace(spec, eager_only=True),
        runner=runner.key,
        environment=runner.environment,
        rules=Rules(),
        checks=frozenset({"outputs"}),
        room=runner.room,
        gpus=len(runner.machine.gpus),
    )
    with suppress(UsageError):  # the case's own run reports that
        return run_in_workers(runner, case_config, load)[0].measurement
    return None


def _identities(runner: Runner, cases: list[tuple[CaseSpec, Load]]) -> dict[str, BaselineData]:
    found = in_parallel(lambda case: _identity(runner, *case), cases, runner.parallel)
    return {spec.id: facts for (spec, _), facts in zip(cases, found, strict=True) if facts}


def trace(
    runner: Runner, catalogue: Catalogue, store: Store, orphans: Sequence[str], base: BaseRevision | None
) -> RenameLookup:
    """`orphans` are the baseline files that have no case. Nothing is built unless a case has come and another gone."""
    in_base: dict[str, CaseSpec] = {}
    notes: list[str] = []
    moved = _moved_baselines(base, store) if base else {}
    if base:
        in_base, notes = _cases_of_the_base(base, runner.workspace, catalogue, bool(store.files(runner.key)))
    former_ids = {new.id: old_id for (key, old_id), new in moved.items() if key == runner.key}
    readable = (readable_baseline((store.folder / file).read_bytes()) for file in orphans)
    stored: dict[str, BaselineData] = {each.id: each for each in readable if each}
    gone = [spec for spec in in_base.values() if spec.id not in catalogue.cases and spec.id not in former_ids.values()]
    without_baseline = (catalogue.cases[each] for each in catalogue.mine if not store.path(runner.key, each).exists())
    new = [spec for spec in without_baseline if stored or spec.id not in in_base]
    if new and (stored or gone):
        unknown = (spec for spec in gone if spec.id not in stored)
        theirs = [(spec, found[0]) for spec in unknown if base and (found := base.find([spec.id], spec.suite_file))]
        ours = _identities(runner, [(spec, catalogue.loads[spec.suite_file]) for spec in new])
        former_ids |= matching.match(ours, _identities(runner, theirs) | stored)
    notes += [f"{quote(new_id)} is {quote(old)} of the base." for new_id, old in former_ids.items() if old in in_base]
    return RenameLookup(former_ids, moved, [spec.id for spec in gone if spec.id not in former_ids.values()], notes)
