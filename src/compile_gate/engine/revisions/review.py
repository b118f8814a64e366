"""What a change does to the gate itself: the cases that it deletes, and the baselines and rules that it loosens."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from compile_gate.engine.discovery import Catalogue
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.workers.process import WorkerError
from compile_gate.engine.workspace import Workspace
from compile_gate.judge import renames, review
from compile_gate.records.baselines import Baseline, Store, readable_baseline
from compile_gate.records.cases import CaseSpec, matches
from compile_gate.records.config import Config
from compile_gate.records.project import CONFIG_FILES
from compile_gate.records.results import Finding, Loosened
from compile_gate.records.wording import quote

_DEPENDENCY_FILES = (
    *("requirements*.txt", "constraints*.txt", "*.lock", "pylock*.toml", "environment*.y*ml"),
    *("pyproject.toml", "setup.py", "setup.cfg", "Pipfile", "Dockerfile*"),
)
_NOT_READ_BY_SUITES = (".md", ".rst")


def warn_of_dependencies(base: BaseRevision) -> list[Finding]:
    changed = [path for path in base.changed_files if any(matches(each, path.name) for each in _DEPENDENCY_FILES)]
    if not changed:
        return []
    names = ", ".join(quote(path.relative_to(base.revision.top).as_posix()) for path in changed)
    message = (
        f"Dependency files changed ({names}), but both revisions ran with the packages installed now, so their "
        "effect is not seen."
    )
    return [Finding(check="baseline", severity="warn", message=message)]


def _may_have_deleted_cases(base: BaseRevision, has_baselines: bool) -> bool:
    """Listing the base's cases means importing its suites. Baselines show a grid that another file has shrunk."""
    changed = [path for path in base.changed_files if path.suffix not in _NOT_READ_BY_SUITES]
    if not has_baselines:
        return bool(changed)
    return any(matches("gate_*.py", path.name) or path.name in CONFIG_FILES for path in changed)


def cases_of_the_base(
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


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def moved_baselines(base: BaseRevision, store: Store) -> dict[tuple[str, str], Baseline]:
    """The baselines that the change has under a new id, by their runner and their old id."""
    gone = [old for path, data in base.baseline_files.items() if not path.exists() and (old := readable_baseline(data))]
    moved = {}
    for runner in {old.runner for old in gone}:
        paths = ((store.folder / file).resolve() for file in store.files(runner))
        added = (readable_baseline(_read(path)) for path in paths if path not in base.baseline_files)
        new = {each.id: each for each in added if each}
        for new_id, old_id in renames.match(new, {old.id: old for old in gone if old.runner == runner}).items():
            moved[runner, old_id] = new[new_id]
    return moved


def loosened(
    base: BaseRevision, config: Config, runner: str, ids: list[str], moved: Mapping[tuple[str, str], Baseline]
) -> Iterator[Loosened]:
    """This covers the baselines of every runner, because there may be no run on the others."""
    ids_by_runner = {runner: set(ids)}
    for path, data in base.baseline_files.items():
        if old := readable_baseline(data):
            ids_by_runner.setdefault(old.runner, set()).add(old.id)
            if (now := _read(path)) != data:
                yield from review.baselines(old, moved.get((old.runner, old.id)) or readable_baseline(now))
    ordered = {name: sorted(found) for name, found in ids_by_runner.items()}
    yield from review.rules(base.config, config, ordered)
