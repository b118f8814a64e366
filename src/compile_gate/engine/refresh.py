"""Writing the baselines that results make."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from compile_gate.engine.options import Options
from compile_gate.judge.accept import accepted, what_moved
from compile_gate.records.baselines import Baseline, Store, facts_of, relative_path
from compile_gate.records.cases import pick
from compile_gate.records.errors import UsageError
from compile_gate.records.files import NewerSchemaError
from compile_gate.records.measurement import SECTIONS
from compile_gate.records.results import CaseResult, Results
from compile_gate.records.results_files import merge, mixed_commits, read_all

Action = Literal["created", "updated", "replaced", "unchanged", "refused", "kept", "removed"]


@dataclass(frozen=True)
class Change:
    action: Action
    subject: str
    details: tuple[str, ...] = ()


def _refresh(store: Store, case: CaseResult) -> Change:
    if case.wrong:
        return Change("refused", case.id, ("it is wrong or not compiled, which only a rule can allow",))
    if case.measurement is None or case.errors:
        return Change("kept", case.id, (f"skipped: {case.skip_reason}" if case.skip_reason else "it was not measured",))
    action: Action = "created"
    try:
        stored = store.read(case.runner, case.id)
    except NewerSchemaError:
        raise
    except UsageError:
        stored, action = None, "replaced"
    old = facts_of(stored) if stored else None
    new = accepted(case, old)
    if new == old:
        return Change("unchanged", case.id)
    fields = {field.name: getattr(new, field.name) for field in dataclasses.fields(new)}
    store.write(Baseline(id=case.id, runner=case.runner, **fields))
    return Change("updated", case.id, tuple(what_moved(old, new))) if old else Change(action, case.id)


def _narrowed(case: CaseResult, checks: frozenset[str]) -> CaseResult:
    if case.measurement is None:
        return case
    left_out: dict[str, Any] = {name: None for name, users in SECTIONS.items() if not users & checks}
    return dataclasses.replace(case, measurement=dataclasses.replace(case.measurement, **left_out))


def from_files(paths: Sequence[Path], options: Options) -> Results:
    """The part of earlier runs that the options select."""
    if options.params or options.cold or options.device != "auto":
        raise UsageError("--from measures nothing, so --param, --cold and --device do not go with it.")
    runs = read_all(paths)
    if mixed := mixed_commits(runs):
        raise UsageError(f"{mixed} Accept one run at a time.")
    results = merge(runs, whole=False)
    cases = [case for case in results.cases if options.runner in (None, case.runner)]
    ids = sorted({case.id for case in cases})
    wanted = {each for pattern in options.patterns for each in pick(pattern, ids)} if options.patterns else set(ids)
    if not wanted and (options.patterns or options.runner):
        raise UsageError(f"The results hold no such case. They are for {', '.join(results.runners)}.")
    wanted = set(options.shard.take(wanted)) if options.shard else wanted
    return dataclasses.replace(
        results,
        cases=tuple(_narrowed(case, options.checks) for case in cases if case.id in wanted),
        runners=(options.runner,) if options.runner else results.runners,
        shard=options.shard or results.shard,
    )


def write_baselines(store: Store, results: Results, prune: bool) -> list[Change]:
    with store.updating():
        changes = [_refresh(store, case) for case in results.cases]
        if prune:
            # Only files that are really there and belong to no case: the list may come from someone else's run.
            present = {file for runner in results.runners for file in store.files(runner)}
            owned = {relative_path(case.runner, case.id).as_posix() for case in results.cases}
            for file in sorted((set(results.orphans) & present) - owned):
                store.remove(file)
                changes.append(Change("removed", file))
    return changes
