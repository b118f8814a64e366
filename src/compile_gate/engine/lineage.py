"""Which cases were renamed, moved or deleted, so that none of that hides a regression."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from compile_gate.engine.cases.brief import Brief
from compile_gate.engine.cases.run_in_workers import run_in_workers
from compile_gate.engine.discovery import Catalogue
from compile_gate.engine.parallel import in_parallel
from compile_gate.engine.revisions import review
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.runner import Runner
from compile_gate.judge import renames
from compile_gate.records.baselines import Baseline, Store, readable_baseline
from compile_gate.records.cases import CaseSpec
from compile_gate.records.checks import Rules
from compile_gate.records.errors import UsageError
from compile_gate.records.measurement import Facts
from compile_gate.records.protocol import Load
from compile_gate.records.wording import quote


@dataclass(frozen=True)
class Lineage:
    former_ids: dict[str, str]  # by the present ids
    moved: dict[tuple[str, str], Baseline]  # those that the change has moved already, by runner and former id
    deleted: list[str]  # cases of the base revision
    notes: list[str]


def _identity(runner: Runner, spec: CaseSpec, load: Load) -> Facts | None:
    """The calls and the numbers of a case, from its eager build alone."""
    if spec.command:
        return Facts(environment=runner.environment, definition=spec.definition(None))
    brief = Brief(
        spec=dataclasses.replace(spec, eager_only=True),
        runner=runner.key,
        environment=runner.environment,
        rules=Rules(),
        checks=frozenset({"outputs"}),
        room=runner.room,
        gpus=len(runner.machine.gpus),
    )
    with suppress(UsageError):  # the case's own run reports that
        return run_in_workers(runner, brief, load)[0].measurement
    return None


def _identities(runner: Runner, cases: list[tuple[CaseSpec, Load]]) -> dict[str, Facts]:
    found = in_parallel(lambda case: _identity(runner, *case), cases, runner.parallel)
    return {spec.id: facts for (spec, _), facts in zip(cases, found, strict=True) if facts}


def trace(
    runner: Runner, catalogue: Catalogue, store: Store, orphans: Sequence[str], base: BaseRevision | None
) -> Lineage:
    """`orphans` are the baseline files that have no case. Nothing is built unless a case has come and another gone."""
    in_base: dict[str, CaseSpec] = {}
    notes: list[str] = []
    moved = review.moved_baselines(base, store) if base else {}
    if base:
        in_base, notes = review.cases_of_the_base(base, runner.workspace, catalogue, bool(store.files(runner.key)))
    former_ids = {new.id: old_id for (key, old_id), new in moved.items() if key == runner.key}
    readable = (readable_baseline((store.folder / file).read_bytes()) for file in orphans)
    stored: dict[str, Facts] = {each.id: each for each in readable if each}
    gone = [spec for spec in in_base.values() if spec.id not in catalogue.cases and spec.id not in former_ids.values()]
    without_baseline = (catalogue.cases[each] for each in catalogue.mine if not store.path(runner.key, each).exists())
    new = [spec for spec in without_baseline if stored or spec.id not in in_base]
    if new and (stored or gone):
        unknown = (spec for spec in gone if spec.id not in stored)
        theirs = [(spec, found[0]) for spec in unknown if base and (found := base.find([spec.id], spec.suite_file))]
        ours = _identities(runner, [(spec, catalogue.loads[spec.suite_file]) for spec in new])
        former_ids |= renames.match(ours, _identities(runner, theirs) | stored)
    notes += [f"{quote(new_id)} is {quote(old)} of the base." for new_id, old in former_ids.items() if old in in_base]
    return Lineage(former_ids, moved, [spec.id for spec in gone if spec.id not in former_ids.values()], notes)
